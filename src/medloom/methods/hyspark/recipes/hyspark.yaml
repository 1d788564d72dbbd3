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
