format_version: 1
recipe: hyspark-small
method: hyspark
data:
  sources: [../data]
  columns: {}
  modality: auto
  train_cases: null
init: null
device: cpu
precision: fp32
seed: 0
steps: 44
epochs: null
minutes: null
batch_size: 2
micro_batch_size: null
freeze: null
optimizer:
  name: adamw
  lr: 0.005
  weight_decay: 0.04
  final_weight_decay: 0.2
  betas: [0.9, 0.999]
  momentum: 0.9
  nesterov: false
  clip: 5.0
  groups: {}
schedule:
  shape: cosine
  warmup: 0.1
  start: 0.005
  end: 0.001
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
    mr:
      spacing_mm: [1.0, 1.5, 2.5]
      intensity: zscore
  spacing_mm: null
  max_voxels: 2000000
  trim: true
crop: [16, 16, 8]
crop_voxels: 50000
crops_per_scan: 1
augment:
  flip: [0.2, 0.2, 0.1]
  warp: 0.0
  rotation_degrees: 15.0
  zoom: 0.15
  intensity: 0.0
  scale: 0.1
  shift: 0.1
  gamma: 0.0
  noise: 0.0
encoder:
  widths: [4, 8, 12]
  blocks: [1, 1, 1]
  expansions: [2, 2, 2]
  transformer_blocks: 1
  heads: 2
decoder_width: 16
mask_ratio: 0.75
