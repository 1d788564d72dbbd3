# Zero-shot classification: ACE-LoRA adapts BiomedCLIP on images with reports
method: ace_lora
epochs: 40
batch_size: 64
backbone:
  name: auto
images:
  resampling: bicubic
optimizer:
  lr: 1e-3
  weight_decay: 0.01
schedule:
  warmup: 0.025 # one epoch of the 40
  start: 0
  end: 0
  ends_after_last_step: true
