# Self-supervised pre-training of a 2D encoder with BYOL, at the published size
method: byol
epochs: 1000
batch_size: 128
views:
  area: [0.08, 1]
  flip: 0.5
  jitter: 0.3
  brightness: 0.8
  contrast: 0.8
  saturation: 0.8
  hue: 0.2
  grey: 0.2
  blur: [0.2, 0.2]
optimizer:
  lr: 5e-5 # 1e-4 × batch / 256
  weight_decay: 1e-6
schedule:
  shape: constant
  warmup: 0
for_image_encoders: # pretrained weights change more slowly than the new heads
  freeze_batch_norm: true # new statistics alone would change the features
  optimizer:
    groups:
      encoder: {lr_scale: 0.2}
