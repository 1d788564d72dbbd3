"""PNG, JPEG, TIFF and their like, as they are displayed."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from medloom.io.dicom import is_dicom, read_dicom_image
from medloom.io.files import UnusableFile
from medloom.io.volume import Array

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")
LEAST_UPPER_BYTE = 64
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES or is_dicom(path)


def read_picture(path: Path) -> Array:
    """(H, W, C) in the file's own values. But for DICOM, the content decides the format."""
    from PIL import Image, UnidentifiedImageError

    if path.is_dir():
        raise UnusableFile(path, "is a folder. Give one image; `medloom predict` takes folders.")
    if is_dicom(path):
        return read_dicom_image(path)
    try:
        with Image.open(path, formats=_FORMATS) as picture:
            # The further frames of a camera's JPEG are previews.
            if (frames := getattr(picture, "n_frames", 1)) > 1 and picture.format != "MPO":
                raise UnusableFile(path, f"holds {frames} frames. Save each as a file of its own.")
            is_cut = picture.mode.startswith("RGB") and ";16" in str(picture.tile)
            pixels = pixels_of(picture)
            # Pillow keeps only the upper byte of 16-bit colour.
            if is_cut and pixels.max() < LEAST_UPPER_BYTE:
                raise UnusableFile(
                    path,
                    "is 16-bit colour with only its low bits in use. Scale it to 8 or 16 bits.",
                )
            return pixels
    except Image.DecompressionBombError:
        fault = f"is too large: it claims over {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels"
        raise UnusableFile(path, f"{fault}. Save a smaller copy, or tiles.") from None
    except UnidentifiedImageError:
        fault = "is no PNG, JPEG or TIFF that can be read" if path.stat().st_size else "is empty"
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        unreadable = getattr(error, "strerror", None)
        fault = f"cannot be read: {unreadable}" if unreadable else f"is damaged ({error})"
    raise UnusableFile(path, f"{fault}. Copy or export it again.")


def pixels_of(picture: "Image") -> Array:
    """Upright, with a palette's colours and without alpha."""
    from PIL import ImageOps

    upright = ImageOps.exif_transpose(picture)
    if upright.mode in ("1", "LA"):
        upright = upright.convert("L")
    elif upright.mode == "P":  # by way of RGBA, because a palette may hold transparency
        upright = upright.convert("RGBA").convert("RGB")
    elif upright.mode not in ("L", "F") and not upright.mode.startswith("I"):
        upright = upright.convert("RGB")
    return np.atleast_3d(np.asarray(upright))
