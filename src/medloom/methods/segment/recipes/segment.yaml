# Segmentation of volumes or images, with HySparK's published fine-tuning network
method: segment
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
  network: unet
  epochs: 1000
  batch_size: 12
  crops_per_scan: 1
  crop: auto
  crop_voxels: 262144
  preparation:
    trim: false
  unet:
    widths: [32, 64, 128, 256, 512, 512, 512, 512]
  supervised_scales: 3
  augment:
    flip: [0, 0, 0]
    warp: 0.3
  optimizer:
    lr: 1e-3
