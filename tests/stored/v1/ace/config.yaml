format_version: 1
recipe: ace-lora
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
  lr: 0.001
  weight_decay: 0.01
  final_weight_decay: null
  betas: [0.9, 0.999]
  momentum: 0.9
  nesterov: false
  clip: null
  groups: {}
schedule:
  shape: cosine
  warmup: 0.025
  start: 0.0
  end: 0.0
  ends_after_last_step: true
  power: 0.9
  stages: [{length: 1.0, warmup: null, peak: 1.0}]
validate_every: 44
validation_cases: 3200
save_every: 40
devices: 1
threads: 1
workers: 0
backbone:
  name: vit_base_patch16_224
  options:
    patch_size: 8
    embed_dim: 16
    depth: 1
    num_heads: 2
images:
  size: 64
  fit: squash
  resampling: bicubic
  channels: 3
  white: 255
  mean: [0.48145466, 0.4578275, 0.40821073]
  std: [0.26862954, 0.26130258, 0.27577711]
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
  vocabulary: 200
  width: 16
  blocks: 1
  heads: 4
  mlp_width: 64
  positions: 64
  token_types: 2
  norm_eps: 1.0e-12
  pad_id: 0
projection:
  width: 32
  text: mlp
  image_bias: false
lora:
  towers: both
  rank: 4
  alpha: 1.0
  projections: [q, k, v]
  image_blocks: null
  text_blocks: null
hypergraph:
  towers: both
  width: 16
  attended: 5
  neighbours: 5
  start: random
dropout: 0.0
text:
  length: 32
  sections: false
  templates: ['a chest X-ray image of {}.', 'Findings suggesting {}.']
  normal: No Finding
  abnormal: abnormal findings
published_faults: false
multi_label: true
base: ../reports/clip
label_guided: true
shared_findings: 0.0
sentence_share: 1.0
