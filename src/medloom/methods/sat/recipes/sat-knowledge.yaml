# Pre-training of SAT's text encoder on terms, definitions and masks, at the published size
method: sat.knowledge
steps: 200000
batch_size: 128
crop: [288, 288, 96]
preparation:
  spacing_mm: [1, 1, 3]
  intensity: clipped
modalities: [ct, mr, us, pet, microscopy]
text:
  trained_layers: 3
  dropout: 0.1
ratios:
  umls_def: [0.1, 0]
  umls_kg: [0, 0.02]
  website_knowledge_lab2def_gpt: [1, 0.5]
optimizer:
  lr: 1e-5
schedule:
  warmup: 0.1
  start: 0
  end: 0
  counts_from_one: true
  stages: [{length: 1}, {length: 1}]
