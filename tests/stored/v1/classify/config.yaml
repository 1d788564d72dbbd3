format_version: 1
recipe: classify-small
method: classify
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
freeze: encoder
optimizer:
  name: adamw
  lr: 0.0001
  weight_decay: 0.05
  final_weight_decay: null
  betas: [0.9, 0.99]
  momentum: 0.9
  nesterov: false
  clip: null
  groups:
    head:
      lr_scale: 3.0
      decay_scale: 1.0
schedule:
  shape: cosine
  warmup: 0.05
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
  name: resnet14t_narrow
images:
  size: 32
  channels: 3
  white: 255
  mean: [0.4669, 0.4461, 0.4585]
  std: [0.142, 0.1338, 0.1394]
views:
  area: [0.65, 1.0]
  aspect: 1.3333333333333333
  rotation_degrees: 180.0
  flip: 0.5
  jitter: 0.5
  brightness: 0.1
  contrast: 0.1
  saturation: 0.0
  hue: 0.0
  grey: 0.0
  blur: [0.0, 0.0]
  blur_kernel: 3
  blur_sigma: [1.0, 2.0]
  solarise: [0.0, 0.0]
recompute: false
preparation:
  modalities: {}
  spacing_mm: null
  max_voxels: 100000
  trim: true
crop: auto
crop_voxels: 100000
crops_per_scan: 1
augment:
  flip: [0.0, 0.0, 0.0]
  warp: 0.5
  rotation_degrees: 15.0
  zoom: 0.15
  intensity: 0.3
  scale: 0.1
  shift: 0.1
  gamma: 0.0
  noise: 0.0
encoder:
  widths: [8, 16, 32, 48]
  blocks: [1, 1, 1, 1]
  expansions: [2, 2, 2, 2]
  transformer_blocks: 2
  heads: 4
multi_label: false
kept_stages: 2
balance: 1.0
