# Segmentation of volumes or images with a self-configuring U-Net, for a laptop CPU
recipe: segment
steps: 4000
core_minutes: 20
encoder: # the same as in hyspark-small
  widths: [8, 16, 32, 48]
  blocks: [1, 1, 1, 1]
  expansions: [2, 2, 2, 2]
  transformer_blocks: 2
  heads: 4
supervised_scales: 2
foreground: 0.75
window:
  batch: 4
for_images:
  min_batch_size: 4
for_image_encoders:
  images: {size: 224}
  steps: 4000
  epochs: null
  batch_size: 4
  crop_voxels: 80000 # the whole image
  preparation: {max_voxels: 65536}
  supervised_scales: 2
