"""PNG, JPEG, TIFF and their like, as they are displayed, at their own bit depth."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from medloom.io.files import UnusableFile, damaged
from medloom.io.formats.dicom.files import is_dicom
from medloom.io.formats.dicom.pixels import read_image
from medloom.io.volume import MAX_PIXELS, Array, check_pixels

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ORIENTATION_TAG = 274


@dataclass(frozen=True)
class DecodedImage:
    pixels: Array
    """(H, W, 1 or 3), in the file's own values."""
    spacing_mm: tuple[float, float] | None = None
    is_ct: bool = False


def read_2d_image(path: Path) -> DecodedImage:
    """The content decides the format."""
    if is_dicom(path):
        return DecodedImage(*read_image(path))
    if (deep := read_deep_tiff(path)) is not None:
        return DecodedImage(deep)
    with opened_image(path) as picture:
        # Pillow keeps only the upper byte of 16-bit colour.
        if (
            picture.format == "PNG"
            and picture.mode.startswith("RGB")
            and ";16" in str(picture.tile)
        ):
            from imagecodecs import png_decode

            pixels = _without_alpha(png_decode(path.read_bytes()))
            return DecodedImage(_upright(pixels, picture.getexif().get(_ORIENTATION_TAG, 1)))
        return DecodedImage(pixels_of(picture))


@contextmanager
def opened_image(path: Path) -> Iterator["ImageFile"]:
    from PIL import Image, UnidentifiedImageError

    try:
        # Given a path, Pillow maps a plain TIFF, and scrambles one that is stored on its side.
        with path.open("rb") as file, Image.open(file, formats=_FORMATS) as picture:
            # The further frames of a camera's JPEG are previews; a TIFF's have been counted.
            if picture.format not in ("MPO", "TIFF"):
                _check_frames(path, getattr(picture, "n_frames", 1))
            yield picture
    except Image.DecompressionBombError:
        fault = f"is too large: it claims over {MAX_PIXELS:,} pixels"
        raise UnusableFile(path, f"{fault}. Save a smaller copy, or tiles.") from None
    except UnidentifiedImageError:
        fault = "is no PNG, JPEG or TIFF that can be read" if path.stat().st_size else "is empty"
        raise UnusableFile(path, f"{fault}. Copy or export it again.") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise damaged(path, error) from None


def read_deep_tiff(path: Path) -> Array | None:
    """A TIFF of more than 8 bits, most kinds of which Pillow cuts or refuses; else None."""
    if path.is_dir():
        raise UnusableFile(path, "is a folder. Give one image; `medloom predict` takes folders.")
    try:
        with path.open("rb") as file:
            if file.read(4) not in _TIFF_STARTS:
                return None
        import tifffile

        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            check_pixels(path, page.imagewidth, page.imagelength)
            full = [own for own in tiff.pages if own.shape == page.shape]  # not its thumbnails
            _check_frames(path, len(full) * page.imagedepth)
            is_grey = page.photometric in (0, 1)
            if page.samplesperpixel > (2 if is_grey else 4):
                fault = f"has {page.samplesperpixel} channels. Save it as grey, or as RGB."
                raise UnusableFile(path, fault)
            if np.max(page.bitspersample) <= 8 or page.photometric not in (0, 1, 2):
                return None
            pixels = page.asarray()
            pixels = _without_alpha(np.moveaxis(pixels, 0, -1) if page.axes[0] == "S" else pixels)
            if page.photometric == 0:  # white is the lowest value
                top = {"u": 2**page.bitspersample - 1, "i": -1}.get(pixels.dtype.kind, pixels.max())
                pixels = top - pixels
            return _upright(pixels, page.tags.valueof(_ORIENTATION_TAG, 1))
    except (OSError, ValueError, LookupError, RuntimeError, TypeError, ArithmeticError) as error:
        raise damaged(path, error) from None


def _check_frames(path: Path, frames: int) -> None:
    if frames > 1:
        raise UnusableFile(
            path,
            f"holds {frames} frames. Save each as a file of its own, or all as a NIfTI volume.",
        )


def _without_alpha(pixels: Array) -> Array:
    pixels = np.atleast_3d(pixels)
    return pixels[..., : 3 if pixels.shape[2] >= 3 else 1]


def _upright(pixels: Array, orientation: int) -> Array:
    """By the orientation tag of TIFF and EXIF."""
    pixels = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
    down, across = (-1 if orientation in own else 1 for own in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return pixels[::down, ::across]


def pixels_of(picture: "Image") -> Array:
    """Upright, with a palette's colours and without alpha."""
    from PIL import ImageOps

    reoriented = ImageOps.exif_transpose(picture)
    if reoriented.mode in ("1", "LA"):
        reoriented = reoriented.convert("L")
    elif reoriented.mode == "P":  # by way of RGBA, because a palette may hold transparency
        reoriented = reoriented.convert("RGBA").convert("RGB")
    elif reoriented.mode not in ("L", "F") and not reoriented.mode.startswith("I"):
        reoriented = reoriented.convert("RGB")
    return np.atleast_3d(np.asarray(reoriented))
