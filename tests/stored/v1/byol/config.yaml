format_version: 1
recipe: byol
method: byol
data:
  sources: [../pictures/table.csv]
  columns: {}
  findings: auto
  modality: auto
  train_cases: null
  train_share: 1.0
  share_seed: 0
init: null
device: cpu
precision: fp32
seed: 0
steps: 44
epochs: null
minutes: null
batch_size: 8
micro_batch_size: null
freeze: null
optimizer:
  name: adamw
  lr: 5.0e-05
  weight_decay: 1.0e-06
  final_weight_decay: null
  betas: [0.9, 0.999]
  momentum: 0.9
  nesterov: false
  clip: null
  groups: {}
schedule:
  shape: constant
  warmup: 0.0
  start: 0.005
  end: 0.001
  power: 0.9
  stages: [{length: 1.0, warmup: null, peak: 1.0}]
validate_every: 44
validation_cases: 3200
save_every: 40
devices: 1
threads: 1
workers: 0
backbone:
  name: test_efficientnet
images:
  size: 32
  channels: 3
  white: 255
  mean: [0.4669, 0.4461, 0.4585]
  std: [0.142, 0.1338, 0.1394]
views:
  area: [0.08, 1.0]
  aspect: 1.3333333333333333
  rotation_degrees: 0.0
  flip: 0.5
  jitter: 0.3
  brightness: 0.8
  contrast: 0.8
  saturation: 0.8
  hue: 0.2
  grey: 0.2
  blur: [0.2, 0.2]
  blur_kernel: 3
  blur_sigma: [1.0, 2.0]
  solarise: [0.0, 0.0]
recompute: false
heads:
  hidden_width: 32
  predictor_width: 32
  width: 16
  projector_layers: 2
target_momentum: 0.99
views_together: false
