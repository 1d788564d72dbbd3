"""Label maps as pictures. Their pixels are numbers, where an image's are colours."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from medloom.io.files import UnusableFile, replacing
from medloom.io.formats.images import opened_image, pixels_of, read_deep_tiff
from medloom.io.volume import Array

if TYPE_CHECKING:
    from PIL.Image import Image

NEARLY_BLACK = 32
MOST_GREYS = 8


def read_2d_mask(path: Path) -> Array:
    """(H, W). One colour on black is 0 and 255."""
    from PIL import ImageOps

    if (values := read_deep_tiff(path)) is None:
        with opened_image(path) as picture:
            if picture.format in ("JPEG", "MPO"):
                return _without_ringing(pixels_of(picture).max(2), path)
            values = _numbers(ImageOps.exif_transpose(picture))
    if (values == values[..., :1]).all():
        return _checked_greys(values[..., 0], path)
    marked = values.any(2)
    if (values[marked] != values[marked][0]).any():
        raise UnusableFile(
            path,
            "is a mask of several colours, which name no labels. "
            "Save it in grey or with a palette, with a number for each label.",
        )
    return np.where(marked, 255, 0)


def _checked_greys(values: Array, path: Path) -> Array:
    greys, counts = np.unique(values[values > 0], return_counts=True)
    if len(greys) > MOST_GREYS and greys[counts.argmax()] == 255:
        raise UnusableFile(
            path,
            f"is white with blurred edges, of {len(greys)} greys. "
            "Export it again, with nearest-neighbour resampling.",
        )
    return values // 257 if greys.tolist() == [2**16 - 1] else values


def _numbers(picture: "Image") -> Array:
    pixels = pixels_of(picture)
    if picture.mode == "P":
        indices = np.atleast_3d(np.asarray(picture))
        # A palette's indices are the labels, unless an optimiser has made or reordered it.
        was_grey = (pixels == pixels[..., :1]).all() and 0 < pixels.max() < NEARLY_BLACK
        is_black = ~pixels.any(2)
        return pixels if was_grey or indices[is_black].any() else indices
    if "A" in picture.getbands() and np.ptp(alpha := np.asarray(picture.getchannel("A"))):
        painted = alpha[..., None] > 0
        return pixels * painted if (pixels * painted).any() else painted * 255
    return pixels


def _without_ringing(grey: Array, path: Path) -> Array:
    if np.mean((grey > NEARLY_BLACK) & (grey < 255 - NEARLY_BLACK)) > 0.02 or 0 < grey.max() < 128:
        raise UnusableFile(
            path, "is a JPEG, which has blurred its labels. Save it as PNG, from the original."
        )
    return (grey > 127) * 255


def write_png(path: Path, values: Array) -> None:
    """(H, W) labels or, as 16 bits, probabilities."""
    from PIL import Image

    if values.dtype.kind == "f":
        values = np.rint(values * (2**16 - 1))
    with replacing(path) as partial:
        stored = values if values.dtype == np.uint8 else values.astype(np.uint16)
        Image.fromarray(np.ascontiguousarray(stored)).save(partial, "PNG")
