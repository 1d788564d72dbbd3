"""Preprocessing of a 2D image that is stored as a volume of one slice."""

import math

import numpy as np

from medloom.data.reading import BIT_DEPTHS
from medloom.io.volume import Volume


def at_common_size(image: Volume, pixels: int) -> Volume:
    """Resizes an image to about this many pixels, with antialiasing. It keeps its aspect ratio."""
    from PIL import Image

    sides = np.array(image.grid.shape[:2])
    resized = np.rint(sides * math.sqrt(pixels / sides.prod())).clip(1).astype(int)
    if (resized == sides).all():
        return image
    width, height = resized.tolist()
    planes = [
        Image.fromarray(plane).resize((height, width), Image.Resampling.BILINEAR)
        for plane in image.voxels[..., 0].astype(np.float32)
    ]
    # The images' outer edges coincide, so the centres of their first pixels do not.
    zoom = sides / resized
    to_original = np.diag([*zoom, 1, 1])
    to_original[:2, 3] = (zoom - 1) / 2
    return Volume(np.stack([*map(np.asarray, planes)])[..., None], image.affine @ to_original)


def in_unit_range(image: Volume, white: int) -> Volume:
    """Divides by the white level of the image's bit depth. Above 8 bits, that is at least `white`.

    An image with negative values has no such level, and is stretched from its minimum to maximum.
    """
    low, high = float(image.voxels.min()), float(image.voxels.max())
    if low >= 0:
        level = next(
            (level for level in (1, *(2**n - 1 for n in BIT_DEPTHS)) if high <= level), high
        )
        low, high = 0, max(level, white) if level > 255 else level
    return Volume((image.voxels - np.float32(low)) / np.float32(high - low or 1), image.affine)
