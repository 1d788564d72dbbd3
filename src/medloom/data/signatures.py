"""A small signature of an image or a volume, by which its near-duplicates are found."""

import numpy as np

from medloom.io.volume import Array

SIGNATURE_REVISION = 1
"""Raise it when signatures change, so that stored ones are not compared with new ones."""
SIDE = 16


def signature_of(values: Array) -> bytes:
    """Takes (H, W, C) pixels, or (C, X, Y, Z) voxels after reorientation."""
    grey = values[0] if values.ndim == 4 else values[..., 0]
    sample = grey[np.ix_(*(np.arange(SIDE) * side // SIDE for side in grey.shape))]
    return np.interp(sample, (sample.min(), sample.max()), (0, 255)).astype(np.uint8).tobytes()
