# Segmentation of volumes or images with a self-configuring U-Net, for a laptop CPU
method: segment
adapt: auto
adaptation:
  cached_views: auto
steps: 4000
batch_size: 2
crop_voxels: 50000
preparation:
  max_voxels: 2000000
network: unet
unet:
  widths: [8, 24, 48, 96, 128]
  finest_blocks: 0
encoder: # the same as in hyspark-small
  widths: [8, 16, 32, 48]
  blocks: [1, 1, 1, 1]
  expansions: [2, 2, 2, 2]
  transformer_blocks: 2
  heads: 4
supervised_scales: 2
augment:
  warp: 0.5
  intensity: 0.3
  scale: 0.2
  shift: 0.2
  gamma: 0.4
  noise: 0.1
optimizer:
  name: muon
  lr: 8e-3
  betas: [0.9, 0.99]
  weight_decay: 0.05
  clip: 1
schedule:
  shape: polynomial
  warmup: 0.04
window:
  batch: 4
for_images:
  any_orientation: auto
  optimizer:
    name: adamw
  batch_size: 4
  crop_voxels: 36864
  preparation:
    max_voxels: 65536
    image_pixels: auto
    trim: false
  unet:
    widths: [16, 24, 48, 96, 128, 128]
for_image_encoders:
  images: {size: 224}
  crop_voxels: 80000 # the whole image
  adaptation: {layer_decay: 0.8}
  optimizer:
    lr: 2e-3
    groups:
      encoder: {lr_scale: 0.25}
for_transformers:
  optimizer:
    groups:
      encoder: {lr_scale: 0.03}
