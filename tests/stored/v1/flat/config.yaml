format_version: 1
recipe: segment-small
method: segment
data:
  sources: [../outlined]
  columns: {}
  findings: auto
  modality: auto
  modalities: {}
  orientation: RAS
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
batch_size: 4
micro_batch_size: null
freeze: null
optimizer:
  name: adamw
  lr: 0.03
  weight_decay: 0.05
  final_weight_decay: null
  betas: [0.9, 0.99]
  momentum: 0.9
  nesterov: false
  clip: 1.0
  groups: {}
schedule:
  shape: polynomial
  warmup: 0.04
  start: 0.005
  end: 0.001
  ends_after_last_step: false
  counts_from_one: false
  power: 0.9
  stages: [{length: 1.0, warmup: null, peak: 1.0}]
validate_every: 9
validation_cases: 100
save_every: 40
devices: 1
threads: 1
workers: 0
preparation:
  modalities:
    blue:
      spacing_mm: [1.0, 1.0, 999.0]
      intensity: zscore
    green:
      spacing_mm: [1.0, 1.0, 999.0]
      intensity: zscore
    red:
      spacing_mm: [1.0, 1.0, 999.0]
      intensity: zscore
  spacing_mm: null
  intensity: null
  max_voxels: 65536
  trim: false
crop: [42, 32, 1]
crop_voxels: 36864
crops_per_scan: 1
augment:
  flip: [0.0, 0.0, 0.0]
  warp: 0.5
  rotation_degrees: 15.0
  zoom: 0.15
  intensity: 0.3
  scale: 0.2
  shift: 0.2
  gamma: 0.4
  noise: 0.1
network: unet
encoder:
  widths: [8, 16, 32, 48]
  blocks: [1, 1, 1, 1]
  expansions: [2, 2, 2, 2]
  transformer_blocks: 2
  heads: 4
unet:
  widths: [4, 8]
  blocks: 2
  finest_blocks: 0
  strides: [[2, 2, 1]]
  kernels: [[3, 3, 1], [3, 3, 1]]
supervised_scales: 2
window:
  overlap: 0.5
  batch: 4
foreground: 0.5
