# Masked pre-training of a 3D encoder, for a laptop CPU
method: hyspark
steps: 1500
batch_size: 2
crop_voxels: 50000
preparation:
  max_voxels: 2000000
  slice_axis: auto
encoder:
  widths: [8, 16, 32, 48]
  blocks: [1, 1, 1, 1]
  expansions: [2, 2, 2, 2]
  transformer_blocks: 2
  heads: 4
decoder_width: 64
augment:
  flip: [0.2, 0.2, 0.1]
optimizer:
  lr: 5e-3
  weight_decay: 0.04
  final_weight_decay: 0.2
  clip: 5
schedule:
  warmup: 0.1
