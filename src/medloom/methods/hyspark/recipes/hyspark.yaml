# Masked pre-training of a 3D encoder, at the published size
method: hyspark
epochs: 100
batch_size: 16 # 4 scans, as published for one GPU
crops_per_scan: 4
crop: [96, 96, 96]
preparation:
  slice_axis: auto
  modalities:
    ct:
      spacing_mm: [1.5, 1.5, 1.5]
      intensity: {low: -175, high: 250, mean: -175, std: 425}
augment:
  flip: [0.2, 0.2, 0.1]
optimizer:
  lr: 1e-4
  weight_decay: 0.04
  final_weight_decay: 0.2
  clip: 5
schedule:
  warmup: 0.4
for_unet:
  batch_size: auto
  crop_voxels: auto
  crop: auto
  crops_per_scan: 1
  epochs: null
  steps: 100000
  preparation:
    max_voxels: auto
    max_excess: auto
    modalities:
      ct: {spacing_mm: auto, intensity: auto}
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
