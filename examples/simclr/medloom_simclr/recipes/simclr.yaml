# Contrastive pre-training of a 2D encoder, for a laptop CPU
method: simclr
steps: 3000
batch_size: 64
backbone: {name: resnet14t_narrow}
images: {size: 64}
views: {area: [0.4, 1], rotation_degrees: auto, flip: 0.5, jitter: 0.8, brightness: 0.2, contrast: 0.2}
optimizer: {lr: 3e-3, weight_decay: 0.01}
