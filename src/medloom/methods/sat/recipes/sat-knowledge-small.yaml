# Pre-training of SAT's text encoder on terms, definitions and masks, for a laptop CPU
method: sat.knowledge
steps: 600
batch_size: 32
base: sentence-transformers/all-MiniLM-L6-v2
crop_voxels: 50000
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
text:
  length: 64
  trained_layers: 3
  standardise: true
atlas:
  crops: 2
optimizer:
  lr: 1e-3
  groups:
    text_encoder: {lr_scale: 0.1}
schedule:
  warmup: 0.1
  stages: [{length: 1}, {length: 1}]
