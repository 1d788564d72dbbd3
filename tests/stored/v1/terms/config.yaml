format_version: 1
recipe: sat-knowledge-small
method: sat.knowledge
data:
  sources: [../anatomy, ../data]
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
batch_size: 8
micro_batch_size: null
freeze: null
optimizer:
  name: adamw
  lr: 0.001
  weight_decay: 0.0
  final_weight_decay: null
  betas: [0.9, 0.999]
  momentum: 0.9
  nesterov: false
  clip: null
  groups:
    text_encoder:
      lr_scale: 0.1
      decay_scale: 1.0
schedule:
  shape: cosine
  warmup: 0.1
  start: 0.005
  end: 0.001
  ends_after_last_step: false
  counts_from_one: false
  power: 0.9
  stages: [{length: 1.0, warmup: null, peak: 1.0}, {length: 1.0, warmup: null, peak: 1.0}]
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
      intensity: clipped
  spacing_mm: null
  intensity: clipped
  max_voxels: 260000
  trim: true
crop: [16, 16, 8]
crop_voxels: 50000
crops_per_scan: 1
augment:
  flip: [0.0, 0.0, 0.0]
  warp: 0.0
  rotation_degrees: 15.0
  zoom: 0.15
  intensity: 0.0
  scale: 0.1
  shift: 0.1
  gamma: 0.0
  noise: 0.0
base: ../base
unet:
  widths: [8, 8, 16]
  blocks: 2
  finest_blocks: 1
  copies: 1
  projection_width: 16
width: 16
text_encoder:
  vocabulary: 40
  width: 16
  blocks: 2
  heads: 2
  mlp_width: 32
  positions: 20
  token_types: 2
  norm_eps: 1.0e-12
  pad_id: 0
  kind: bert
text:
  length: 12
  trained_layers: 1
  train_projection: true
  dropout: 0.0
  standardise: true
modalities: [ct, mr, us, pet]
terms:
  rename: {}
  synonyms: {}
atlas_stage: true
atlas:
  crops: 2
  micro_batch_size: null
  masks: 8
ratios: {}
