# Segmentation from text prompts, for a laptop CPU
method: sat
steps: 8000
batch_size: 6
base: sentence-transformers/all-MiniLM-L6-v2
crop_voxels: 50000
protocol_crops: auto
preparation:
  protocols: auto
  max_voxels: 2500000
  intensity: clipped
unet:
  widths: [8, 24, 48, 96, 128]
  residual: true
  blocks: 3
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
  foreground: 0.75
  absent_prompts: 32
batch_dice: true
bce_weight: 5
augment:
  {warp: 0.5, rotation_degrees: 15, zoom: 0.15, intensity: 0.3, scale: 0.2, shift: 0.2, gamma: 0.4,
   noise: 0.1}
variation: {zoom: 0, noise: 0, sharpen: 0, scale: 0, gamma: []}
optimizer:
  name: muon
  lr: 4e-3
  betas: [0.9, 0.99]
  weight_decay: 0.05
  clip: 1
  muon: {lr_scale: 6}
schedule:
  shape: polynomial
  warmup: 0.04
window:
  batch: 4
