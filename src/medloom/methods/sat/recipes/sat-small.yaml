# Segmentation from text prompts, for a laptop CPU
method: sat
steps: 8000
batch_size: 2
base: sentence-transformers/all-MiniLM-L6-v2
crop_voxels: 50000
preparation:
  max_voxels: 260000
  intensity: clipped
unet:
  widths: [8, 16, 32, 64, 128]
  finest_blocks: 1
  copies: 1
  projection_width: 128
width: 128
decoder:
  layers: 2
  heads: 4
  mlp_width: 256
  dropout: 0
  mask_heads: [128, 128, 128]
  last_gelu: false
text:
  length: 64
  train_projection: true
  standardise: true
sampling:
  labels_per_draw: 5
  foreground: 0.67
  absent_prompts: 32
bce_weight: 5
variation: {zoom: 0, noise: 0.1, sharpen: 0, scale: 0.15, gamma: [0.1]}
optimizer:
  lr: 4e-3
  betas: [0.9, 0.99]
  weight_decay: 0.01
  clip: 1
window:
  batch: 4
