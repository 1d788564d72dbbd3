"""Reads PNG, JPEG, TIFF and similar images in display orientation and at full bit depth.

Also reads and writes 2D masks in these formats, whose pixels are label values, not colours.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from medloom.io.files import UnusableFile, damaged, replacing
from medloom.io.formats.dicom.display import Display
from medloom.io.formats.dicom.files import is_dicom
from medloom.io.formats.dicom.pixels import read_image
from medloom.io.formats.dicom.values import Intensities
from medloom.io.formats.tiff_pages import frame_count
from medloom.io.volume import MAX_PIXELS, Array, check_pixels, claim_voxels

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ORIENTATION_TAG = 274
NEARLY_BLACK = 32


@dataclass(frozen=True)
class DecodedImage:
    pixels: Array
    """An (H, W, 1 or 3) array of the file's values, not rescaled."""
    spacing_mm: tuple[float, float] | None = None
    is_ct: bool = False
    display: Display | None = None


def read_2d_image(path: Path, intensities: Intensities = "standard") -> DecodedImage:
    """Detects the format from the file's content."""
    if is_dicom(path):
        return DecodedImage(*read_image(path, intensities))
    if (high_depth := _read_high_depth_tiff(path)) is not None:
        return DecodedImage(high_depth)
    with _opened_image(path) as image:
        # Pillow keeps only the upper byte of 16-bit colour.
        if image.format == "PNG" and image.mode.startswith("RGB") and ";16" in str(image.tile):
            from imagecodecs import png_decode

            pixels = _drop_alpha(png_decode(path.read_bytes()))
            orientation = image.getexif().get(_ORIENTATION_TAG, 1)
            return DecodedImage(_apply_orientation(pixels, orientation))
        return DecodedImage(pixels_of(image))


@contextmanager
def _opened_image(path: Path) -> Iterator["ImageFile"]:
    from PIL import Image, UnidentifiedImageError

    try:
        # Given a path, Pillow memory-maps a plain TIFF, and scrambles one that is stored rotated.
        with path.open("rb") as file, Image.open(file, formats=_FORMATS) as image:
            # A camera JPEG's extra frames are previews, and a TIFF's frames are already checked.
            if image.format not in ("MPO", "TIFF"):
                _check_frames(path, getattr(image, "n_frames", 1))
            claim_voxels(image.size)
            yield image
    except Image.DecompressionBombError:
        problem = f"is too large: it claims over {MAX_PIXELS:,} pixels"
        raise UnusableFile(path, f"{problem}. Save a smaller copy, or tiles.") from None
    except UnidentifiedImageError:
        problem = "is not a readable PNG, JPEG or TIFF" if path.stat().st_size else "is empty"
        raise UnusableFile(path, f"{problem}. Copy or export it again.") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise damaged(path, error) from None


def _read_high_depth_tiff(path: Path) -> Array | None:
    """Reads a TIFF of over 8 bits, which Pillow mostly truncates or rejects; else returns None."""
    if path.is_dir():
        raise UnusableFile(path, "is a folder. Give one image; `medloom predict` takes folders.")
    try:
        with path.open("rb") as file:
            if file.read(4) not in _TIFF_SIGNATURES:
                return None
        import tifffile

        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            check_pixels(path, page.imagewidth, page.imagelength)
            _check_frames(path, frame_count(tiff))
            is_grey = page.photometric in (0, 1)
            if page.samplesperpixel > (2 if is_grey else 4):
                problem = f"has {page.samplesperpixel} channels. Save it as greyscale or RGB."
                raise UnusableFile(path, problem)
            if np.max(page.bitspersample) <= 8 or page.photometric not in (0, 1, 2):
                return None
            claim_voxels(page.shape)
            pixels = page.asarray()
            pixels = _drop_alpha(np.moveaxis(pixels, 0, -1) if page.axes[0] == "S" else pixels)
            if page.photometric == 0:  # white is the lowest value
                maxima = {"u": 2**page.bitspersample - 1, "i": -1}
                pixels = maxima.get(pixels.dtype.kind, pixels.max()) - pixels
            return _apply_orientation(pixels, page.tags.valueof(_ORIENTATION_TAG, 1))
    except (OSError, ValueError, LookupError, RuntimeError, TypeError, ArithmeticError) as error:
        raise damaged(path, error) from None


def _check_frames(path: Path, frames: int) -> None:
    if frames > 1:
        raise UnusableFile(
            path, f"holds {frames} frames. Save each as a separate file, or all as a NIfTI volume."
        )


def _drop_alpha(pixels: Array) -> Array:
    pixels = np.atleast_3d(pixels)
    return pixels[..., : 3 if pixels.shape[2] >= 3 else 1]


def _apply_orientation(pixels: Array, orientation: int) -> Array:
    """Applies the orientation tag of TIFF and EXIF."""
    pixels = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
    row_step, column_step = (
        -1 if orientation in flipped else 1 for flipped in ((3, 4, 7, 8), (2, 3, 6, 7))
    )
    return pixels[::row_step, ::column_step]


def pixels_of(image: "Image") -> Array:
    """Returns the pixels with the EXIF orientation and the palette applied, and without alpha."""
    from PIL import ImageOps

    reoriented = ImageOps.exif_transpose(image)
    if reoriented.mode in ("1", "LA"):
        reoriented = reoriented.convert("L")
    elif reoriented.mode == "P":  # by way of RGBA, because a palette may hold transparency
        reoriented = reoriented.convert("RGBA").convert("RGB")
    elif reoriented.mode not in ("L", "F") and not reoriented.mode.startswith("I"):
        reoriented = reoriented.convert("RGB")
    return np.atleast_3d(np.asarray(reoriented))


def read_2d_mask(path: Path) -> Array:
    """Returns an (H, W) label map. A mask of one colour on black is read as 0 and 255."""
    from PIL import ImageOps

    if (values := _read_high_depth_tiff(path)) is None:
        with _opened_image(path) as image:
            if image.format in ("JPEG", "MPO"):
                return _threshold_jpeg_mask(pixels_of(image).max(2), path)
            values = _label_values(ImageOps.exif_transpose(image), image.format == "GIF")
    if (values == values[..., :1]).all():
        grey = values[..., 0]
        is_white = grey.max() == 2**16 - 1 and not (grey % (2**16 - 1)).any()
        return grey // 257 if is_white else grey
    foreground = values.any(2)
    if (values[foreground] != values[foreground][0]).any():
        raise UnusableFile(
            path,
            "is a mask of several colours, which do not identify labels. "
            "Save it in greyscale or with a palette, with a number for each label.",
        )
    return np.where(foreground, 255, 0)


def _label_values(image: "Image", is_gif: bool) -> Array:
    pixels = pixels_of(image)
    if image.mode == "P":
        indices = np.atleast_3d(np.asarray(image))
        # The palette indices are the labels, unless a PNG optimiser made or reordered the palette.
        # A GIF always has one, which lists only the greys that occur in that file.
        was_grey = (pixels == pixels[..., :1]).all() and (is_gif or 0 < pixels.max() < NEARLY_BLACK)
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
