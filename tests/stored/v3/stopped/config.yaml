format_version: 2
recipe: classify-small
method: classify
data:
  sources: [../data/table.csv]
  columns: {}
  findings: auto
  modality: auto
  modalities: {}
  orientation: RAS
  train_cases: null
  train_share: 1.0
  share_seed: 0
  fold: null
  patient_ids: shared
  split_version: 2
init: null
postprocessing: auto
device: cpu
precision: fp32
seed: 0
steps: 44
epochs: null
minutes: null
batch_size: 8
micro_batch_size: null
recompute: false
tf32: true
freeze: null
optimizer:
  name: adamw
  lr: 0.01
  weight_decay: 0.05
  final_weight_decay: null
  betas: [0.9, 0.99]
  muon:
    lr_scale: 6.0
    decay_scale: 4.0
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
  ends_after_last_step: false
  counts_from_one: false
  power: 0.9
  stages: [{length: 1.0, warmup: null, peak: 1.0}]
validate_every: 44
validation_cases: 3200
save_every: 40
devices: 1
threads: 1
workers: 0
backbone:
  name: test_vit
  options:
    depth: 1
    embed_dim: 16
images:
  size: 32
  fit: squash
  resampling: bilinear
  channels: 3
  white: 255
  mean: [0.4917, 0.4702, 0.47]
  std: [0.1001, 0.0592, 0.0593]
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
preparation:
  modalities: {}
  spacing_mm: null
  intensity: null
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
