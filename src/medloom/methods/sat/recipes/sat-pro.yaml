# Segmentation from text prompts, at the published size of SAT-Pro
method: sat
steps: 200000
batch_size: 16
crop: [288, 288, 64]
window:
  size: [288, 288, 96]
preparation:
  spacing_mm: [1, 1, 3]
  intensity: clipped
optimizer:
  lr: 1e-4
  weight_decay: 0.01
schedule:
  warmup: 0.1
  start: 0
  end: 0
  counts_from_one: true
unet:
  widths: [128, 128, 256, 512, 1024, 1536]
  blocks: 3
  projection_width: 1536
decoder:
  mask_heads: [384, 384, 512, 512]
