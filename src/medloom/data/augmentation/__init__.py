"""Random augmentation: patches of volumes, and views of 2D images."""
