format_version: 3
recipe: segment-small
method: segment
data:
  sources: [../data]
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
batch_size: 2
micro_batch_size: null
recompute: false
tf32: true
freeze: null
freeze_batch_norm: false
optimizer:
  name: muon
  lr: 0.008
  weight_decay: 0.05
  final_weight_decay: null
  betas: [0.9, 0.99]
  muon:
    lr_scale: 3.0
    decay_scale: 4.0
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
validate_every: 44
validation_cases: 100
save_every: 40
devices: 1
device_memory_gb: null
threads: 1
workers: 0
adapt: fine-tune
adaptation:
  blocks: 2
  layer_decay: 1.0
  lora_rank: 8
  cached_views: 0
backbone:
  name: densenet121
  options: {}
  library: timm
  arguments: null
images:
  size: 224
  fit: squash
  resampling: bilinear
  channels: auto
  white: auto
  mean: auto
  std: auto
preparation:
  modalities:
    mr:
      spacing_mm: [1.2, 1.2, 7.0]
      intensity: zscore
  spacing_mm: null
  intensity: null
  max_voxels: 2500000
  max_excess: 8.0
  slice_axis: 2
  image_pixels: null
  white: null
  trim: true
crop: [16, 16, 2]
crop_voxels: 50000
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
  elastic: 0.3
  bias_field: 0.3
  blur: 0.3
  low_resolution: 0.3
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
  block_convolutions: 1
  normalisation: weight
  strides: [[2, 2, 1]]
  kernels: [[3, 3, 1], [3, 3, 1]]
supervised_scales: 2
window:
  overlap: 0.5
  batch: 4
find_orientation: true
min_batch_size: 2
core_minutes: 20.0
foreground: 0.75
labelled_scans: 0.67
batch_dice: true
any_orientation: false
swapped_labels: []
