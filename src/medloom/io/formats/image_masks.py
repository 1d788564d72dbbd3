"""Reads and writes label maps as 2D image files, whose pixels are label values, not colours."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from medloom.io.files import UnusableFile, replacing
from medloom.io.formats.images import opened_image, pixels_of, read_high_depth_tiff
from medloom.io.volume import Array

if TYPE_CHECKING:
    from PIL.Image import Image

NEARLY_BLACK = 32
MAX_GREY_LEVELS = 8


def read_2d_mask(path: Path) -> Array:
    """Returns an (H, W) label map. A mask of one colour on black is read as 0 and 255."""
    from PIL import ImageOps

    if (values := read_high_depth_tiff(path)) is None:
        with opened_image(path) as image:
            if image.format in ("JPEG", "MPO"):
                return _threshold_jpeg_mask(pixels_of(image).max(2), path)
            values = _label_values(ImageOps.exif_transpose(image))
    if (values == values[..., :1]).all():
        return _check_grey_levels(values[..., 0], path)
    foreground = values.any(2)
    if (values[foreground] != values[foreground][0]).any():
        raise UnusableFile(
            path,
            "is a mask of several colours, which do not identify labels. "
            "Save it in greyscale or with a palette, with a number for each label.",
        )
    return np.where(foreground, 255, 0)


def _check_grey_levels(values: Array, path: Path) -> Array:
    greys, counts = np.unique(values[values > 0], return_counts=True)
    if len(greys) > MAX_GREY_LEVELS and greys[counts.argmax()] == 255:
        raise UnusableFile(
            path,
            f"is white with blurred edges ({len(greys)} grey levels). "
            "Export it again, with nearest-neighbour resampling.",
        )
    return values // 257 if greys.tolist() == [2**16 - 1] else values


def _label_values(image: "Image") -> Array:
    pixels = pixels_of(image)
    if image.mode == "P":
        indices = np.atleast_3d(np.asarray(image))
        # The palette indices are the labels, unless a PNG optimiser made or reordered the palette.
        was_grey = (pixels == pixels[..., :1]).all() and 0 < pixels.max() < NEARLY_BLACK
        is_black = ~pixels.any(2)
        return pixels if was_grey or indices[is_black].any() else indices
    if "A" in image.getbands() and np.ptp(alpha := np.asarray(image.getchannel("A"))):
        opaque = alpha[..., None] > 0
        return pixels * opaque if (pixels * opaque).any() else opaque * 255
    return pixels


def _threshold_jpeg_mask(grey: Array, path: Path) -> Array:
    if np.mean((grey > NEARLY_BLACK) & (grey < 255 - NEARLY_BLACK)) > 0.02 or 0 < grey.max() < 128:
        raise UnusableFile(
            path, "is a JPEG, which has blurred its labels. Save it as PNG, from the original."
        )
    return (grey > 127) * 255


def write_png(path: Path, values: Array) -> None:
    """Writes an (H, W) label map, or probabilities scaled to 16 bits."""
    from PIL import Image

    if values.dtype.kind == "f":
        values = np.rint(values * (2**16 - 1))
    with replacing(path) as partial:
        stored = values if values.dtype == np.uint8 else values.astype(np.uint16)
        Image.fromarray(np.ascontiguousarray(stored)).save(partial, "PNG")
