# Classification of images or volumes, with an encoder of the published size
method: classify
adapt: auto
adaptation:
  layer_decay: 0.8
  cached_views: auto
head_penalty: 1
epochs: 50
batch_size: 32
views:
  area: [0.5, 1]
  rotation_degrees: auto
  flip: 0.5
  jitter: 0.8
  brightness: 0.15
  contrast: 0.15
  saturation: 0.1
preparation:
  max_voxels: 884736 # 96³, so that a patch covers the whole scan
augment:
  warp: 0.5
  intensity: 0.3
optimizer:
  lr: 3e-4
  weight_decay: 0.05
  groups:
    head: {lr_scale: 10}
for_volumes:
  preparation: {slice_axis: auto}
  batch_size: 4
  optimizer: {lr: 1e-4, clip: 1}
for_transformers:
  images: {size: 224}
  readout_blocks: 4
  kept_stages: 0
  optimizer:
    lr: 1e-4
    clip: 1
    groups:
      head: {lr_scale: 2}
