# Segmentation of volumes or images, with HySparK's published fine-tuning network
method: segment
adapt: auto
adaptation:
  cached_views: auto
epochs: 5000
batch_size: 4
crops_per_scan: 4
crop: [96, 96, 96]
preparation:
  modalities:
    ct:
      spacing_mm: [1.5, 1.5, 2]
      intensity: {low: -175, high: 250, mean: -175, std: 425}
augment:
  flip: [0, 0.2, 0.2]
  intensity: 0.1
optimizer:
  lr: 1e-4
  weight_decay: 1e-5
schedule:
  warmup: 0.01
window:
  batch: 2
for_images: # nnU-Net's 2D sizes
  any_orientation: auto
  network: unet
  epochs: 1000
  batch_size: 12
  crops_per_scan: 1
  crop: auto
  crop_voxels: 262144
  preparation:
    image_pixels: auto
    trim: false
  unet:
    widths: [32, 64, 128, 256, 512, 512, 512, 512]
  supervised_scales: 3
  augment:
    flip: [0, 0, 0]
    warp: 0.3
  optimizer:
    lr: 1e-3
for_image_encoders:
  images: {size: 448}
  adaptation: {layer_decay: 0.8}
  optimizer:
    lr: 2e-3
    groups:
      encoder: {lr_scale: 0.25}
for_transformers:
  optimizer:
    groups:
      encoder: {lr_scale: 0.03}
