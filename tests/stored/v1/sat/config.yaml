format_version: 1
recipe: sat-small
method: sat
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
  lr: 0.02
  weight_decay: 0.01
  final_weight_decay: null
  betas: [0.9, 0.99]
  momentum: 0.9
  nesterov: false
  clip: 1.0
  groups: {}
schedule:
  shape: cosine
  warmup: 0.05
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
  trained_layers: 0
  train_projection: true
  dropout: 0.0
  standardise: true
modalities: [ct, mr, us, pet]
terms:
  rename: {}
  synonyms: {}
decoder:
  layers: 1
  heads: 4
  mlp_width: 32
  dropout: 0.0
  mask_heads: [16, 16]
  last_gelu: false
window:
  overlap: 0.5
  batch: 4
  size: null
inherit_encoder: false
bce_weight: 5.0
sampling:
  data_sets: {}
  labels_per_draw: 5
  foreground: 0.67
  prompts: 32
  absent_prompts: 32.0
variation:
  zoom: 0.0
  noise: 0.1
  sharpen: 0.0
  scale: 0.15
  gamma: [0.1]
