"""A DICOM file that holds one image, such as an X-ray."""

from pathlib import Path

import numpy as np

from medloom.io.files import UnusableFile
from medloom.io.volume import Array


def is_dicom(path: Path) -> bool:
    return path.suffix.lower() == ".dcm"


def read_dicom_image(path: Path) -> Array:
    """(H, W, C) in the stored values, with no window, and with white as the highest."""
    import pydicom
    from pydicom.errors import InvalidDicomError

    try:
        file = pydicom.dcmread(path)
        if (frames := int(file.get("NumberOfFrames") or 1)) > 1:
            raise UnusableFile(path, f"holds {frames} frames. Save each as a file of its own.")
        pixels = file.pixel_array
        if file.PhotometricInterpretation == "PALETTE COLOR":
            pixels = pydicom.pixels.apply_color_lut(pixels, file)
        elif file.PhotometricInterpretation == "MONOCHROME1":
            pixels = (-1 if file.PixelRepresentation else 2**file.BitsStored - 1) - pixels
    except (
        AttributeError,
        EOFError,
        InvalidDicomError,
        OSError,
        RuntimeError,
        ValueError,
    ) as error:
        cause = " ".join(str(error).split())
        raise UnusableFile(
            path, f"is no DICOM image that can be read ({cause}). Export it again, uncompressed."
        ) from None
    return np.atleast_3d(pixels)
