# Segmentation of volumes or images with a self-configuring U-Net, sized to the GPU
method: segment
adapt: auto
adaptation:
  cached_views: auto
steps: 100000
network: unet
batch_size: auto
crop_voxels: auto
preparation:
  max_voxels: auto
  max_excess: auto
  slice_axis: auto
unet:
  widths: auto
  blocks: auto
  finest_blocks: auto
  block_convolutions: auto
  normalisation: auto
supervised_scales: 4
batch_dice: true
foreground: 0.5
slice_jitter: 0.6
labelled_scans: 0.67
unlabelled: auto
self_training:
  max_scans: auto
  fractions: auto
  peak: auto
  min_teacher_dice: auto
any_orientation: auto
find_orientation: auto
swapped_labels: auto
augment:
  flip: auto
  warp: auto
  rotation_degrees: auto
  zoom: auto
  intensity: auto
  scale: auto
  shift: auto
  gamma: auto
  noise: 0.1
  elastic: auto
  bias_field: auto
  blur: auto
  low_resolution: auto
optimizer:
  name: muon
  lr: auto
  betas: [0.9, 0.99]
  weight_decay: 0.05
  clip: 1
  muon: {lr_scale: 3}
schedule:
  shape: polynomial
  warmup: 0.04
window:
  size: auto
  batch: 1
for_images:
  min_batch_size: 12
  preparation:
    image_pixels: auto
    trim: false
for_image_encoders:
  images: {size: 448}
  steps: null
  epochs: 1000
  batch_size: 12
  crop_voxels: 262144
  preparation: {max_voxels: null}
  supervised_scales: 3
  batch_dice: false
  foreground: 0.5
  augment:
    {warp: 0.5, rotation_degrees: 15, zoom: 0.15, intensity: 0.3, scale: 0.2, shift: 0.2, gamma: 0.4,
     elastic: 0, bias_field: 0, blur: 0, low_resolution: 0}
  adaptation: {layer_decay: 0.8}
  optimizer:
    lr: 2e-3
    groups:
      encoder: {lr_scale: 0.25}
for_transformers:
  optimizer:
    groups:
      encoder: {lr_scale: 0.03}
