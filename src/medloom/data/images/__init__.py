"""2D images: their checks, preparation, cache and augmentation."""
