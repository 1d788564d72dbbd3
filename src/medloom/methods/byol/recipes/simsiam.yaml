# Self-supervised pre-training of a 2D encoder with SimSiam, at the published size
recipe: byol
target_momentum: null
