# Classification of images or volumes, for a laptop CPU
method: classify
adapt: auto
adaptation:
  layer_decay: 0.8
  cached_views: auto
head_penalty: 1
steps: 1500
batch_size: 16
backbone:
  name: resnet14t_narrow
images:
  size: 96
kept_stages: 2
views:
  area: [0.65, 1]
  rotation_degrees: auto
  flip: 0.5
  jitter: 0.5
  brightness: 0.1
  contrast: 0.1
encoder: # the same as in hyspark-small
  widths: [8, 16, 32, 48]
  blocks: [1, 1, 1, 1]
  expansions: [2, 2, 2, 2]
  transformer_blocks: 2
  heads: 4
crop_voxels: 100000
preparation:
  max_voxels: 100000
augment:
  warp: 0.5
  intensity: 0.3
optimizer:
  lr: 4e-3
  betas: [0.9, 0.99]
  weight_decay: 0.05
  groups:
    head: {lr_scale: 3}
for_volumes:
  preparation: {slice_axis: auto}
  batch_size: 4
  optimizer: {lr: 1e-3, clip: 1}
for_transformers:
  images: {size: 168}
  readout_blocks: 4
  kept_stages: 0
  optimizer:
    lr: 1e-4
    clip: 1
    groups:
      head: {lr_scale: 2}
