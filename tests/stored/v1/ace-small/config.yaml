format_version: 1
recipe: ace-lora-small
method: ace_lora
data:
  sources: [../reports/table.csv]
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
batch_size: 4
micro_batch_size: null
freeze: null
optimizer:
  name: adamw
  lr: 0.0003
  weight_decay: 0.01
  final_weight_decay: null
  betas: [0.9, 0.999]
  momentum: 0.9
  nesterov: false
  clip: null
  groups:
    encoder:
      lr_scale: 6.0
      decay_scale: 1.0
    text_encoder:
      lr_scale: 6.0
      decay_scale: 1.0
    image_projection:
      lr_scale: 1.0
      decay_scale: 2000.0
    image_head:
      lr_scale: 0.1
      decay_scale: 1.0
    text_head:
      lr_scale: 0.1
      decay_scale: 1.0
schedule:
  shape: cosine
  warmup: 0.05
  start: 0.005
  end: 0.001
  ends_after_last_step: false
  power: 0.9
  stages: [{length: 1.0, warmup: null, peak: 1.0}]
validate_every: 44
validation_cases: 3200
save_every: 40
devices: 1
threads: 1
workers: 0
backbone:
  name: vit_small_patch14_dinov2
  options:
    patch_size: 8
    embed_dim: 32
    depth: 2
    num_heads: 2
    mlp_ratio: 4
    global_pool: avg
images:
  size: 32
  fit: squash
  resampling: bicubic
  channels: 3
  white: 255
  mean: [0.5, 0.4, 0.3]
  std: [0.2, 0.25, 0.3]
views:
  area: [1.0, 1.0]
  aspect: 1.3333333333333333
  rotation_degrees: 0.0
  flip: 0.0
  jitter: 0.0
  brightness: 0.0
  contrast: 0.0
  saturation: 0.0
  hue: 0.0
  grey: 0.0
  blur: [0.0, 0.0]
  blur_kernel: 3
  blur_sigma: [1.0, 2.0]
  solarise: [0.0, 0.0]
recompute: false
text_encoder:
  vocabulary: 64
  width: 32
  blocks: 2
  heads: 2
  mlp_width: 128
  positions: 512
  token_types: 2
  norm_eps: 1.0e-12
  pad_id: 0
projection:
  width: 16
  regions: 3
  context: 0.9
  offset: 60.0
lora:
  towers: both
  rank: 4
  alpha: 1.0
  projections: [q, k, v]
  image_blocks: 3
  text_blocks: 2
hypergraph:
  towers: both
  width: 32
  attended: 5
  neighbours: 5
  start: identity
dropout: 0.0
text:
  length: 256
  sections: false
  templates: ['a chest X-ray image of {}.', 'Findings suggesting {}.']
  normal: No Finding
  abnormal: abnormal findings
published_faults: false
multi_label: true
base:
  image: ../reports/dinov2
  text: ../reports/bert
  image_blocks: 7
  projection:
    width: 16
    regions: 3
    context: 0.9
    offset: 60.0
  scale: 14.0
label_guided: true
shared_findings: 1.0
sentence_share: 0.5
