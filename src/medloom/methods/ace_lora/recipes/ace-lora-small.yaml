# Zero-shot classification: ACE-LoRA on DINOv2 and MiniLM, for a laptop CPU
method: ace_lora
steps: 1000
batch_size: 32
base:
  image: facebook/dinov2-small
  text: sentence-transformers/all-MiniLM-L6-v2
  image_blocks: 7
backbone:
  name: auto
images:
  size: 168
  resampling: bicubic
views:
  area: [0.85, 1]
  aspect: 1.1
  rotation_degrees: 4
  jitter: 0.8
  brightness: 0.1
  contrast: 0.1
lora:
  alpha: 4
  image_blocks: 3
  text_blocks: 2
hypergraph:
  start: identity
dropout: 0
cached_views: auto
shared_findings: 0.25
sentence_share: 0.5
optimizer:
  lr: 3e-4
  weight_decay: 0.01
  groups:
    encoder: {lr_scale: 2.5}
    text_encoder: {lr_scale: 6}
    image_projection: {decay_scale: 2000} # or it would memorise a few thousand images
    image_head: {lr_scale: 0.1}
    text_head: {lr_scale: 0.1}
