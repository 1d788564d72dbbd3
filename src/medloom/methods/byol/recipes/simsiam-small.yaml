# Self-supervised pre-training of a 2D encoder with SimSiam, for a laptop CPU
recipe: byol-small
target_momentum: null
