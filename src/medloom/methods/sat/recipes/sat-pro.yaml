# Segmentation from text prompts, at the published size of SAT-Pro
recipe: sat-nano
unet:
  widths: [128, 128, 256, 512, 1024, 1536]
  blocks: 3
  projection_width: 1536
decoder:
  mask_heads: [384, 384, 512, 512]
