# Segmentation of volumes with HySparK's published fine-tuning network and settings
method: segment
epochs: 5000
batch_size: 4
crops_per_scan: 4
crop: [96, 96, 96]
preparation:
  slice_axis: auto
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
