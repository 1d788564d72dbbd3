# Self-supervised pre-training of a 2D encoder with SimSiam, for a laptop CPU
method: byol
target_momentum: null
steps: 3000
batch_size: 64
backbone:
  name: resnet14t_narrow
images:
  size: 64
heads:
  hidden_width: 512
  predictor_width: 512
  width: 128
views: # mild colour jitter, because colour is diagnostic
  area: [0.6, 1]
  rotation_degrees: auto
  flip: 0.5
  jitter: 0.8
  brightness: 0.2
  contrast: 0.2
  saturation: 0.05
optimizer:
  lr: 3e-3
  weight_decay: 0.01
for_image_encoders: # the new heads learn fast, and the pretrained weights change slowly
  freeze_batch_norm: true # new statistics alone would change the features
  optimizer:
    groups:
      encoder: {lr_scale: 0.01}
for_transformers:
  images: {size: 112}
  optimizer:
    clip: 1
    groups:
      encoder: {lr_scale: 0.002}
