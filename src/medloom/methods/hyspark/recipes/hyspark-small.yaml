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
for_unet:
  batch_size: auto
  crop_voxels: auto
  core_minutes: 20
  preparation:
    max_voxels: auto
    max_excess: auto
  unet:
    widths: auto
    blocks: auto
    finest_blocks: auto
    block_convolutions: auto
    normalisation: auto
  augment: {warp: 0.5}
  optimizer:
    name: muon
    lr: auto
    betas: [0.9, 0.99]
    clip: 1
    muon: {lr_scale: 3}
  schedule: {warmup: 0.04}
