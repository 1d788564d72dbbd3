"""Converts stored pixel values to the modality's units, and finds those that are padding."""

from pathlib import Path
from typing import Any, Literal

import numpy as np

from medloom.io.formats.dicom.files import functional_group, number, stored_frames
from medloom.io.volume import Array

Intensities = Literal["standard", "rescaled"]
"""`rescaled` applies only the modality LUT. `standard` adds padding, SUV and an X-ray's display."""


def rescaled(stored: Array, dataset: Any, frame: int) -> Array:
    """Applies the frame's slope and intercept, which in PET differ between slices (C.11.1)."""
    from pydicom.pixels import apply_modality_lut

    if dataset.get("ModalityLUTSequence"):
        return apply_modality_lut(stored, dataset)
    slope, intercept = _slope_and_intercept(dataset, frame)
    return stored if (slope, intercept) == (1, 0) else stored * slope + intercept


def rescale_into(out: Array, stored: Array, dataset: Any, frame: int) -> None:
    """Gives the result of `rescaled` in float32, for the usual CT without a detour to float64."""
    slope, intercept = _slope_and_intercept(dataset, frame)
    is_exact = slope == 1 and intercept.is_integer() and stored.itemsize <= 2
    if is_exact and not dataset.get("ModalityLUTSequence"):
        np.add(stored, np.float32(intercept), out=out)
    else:
        out[:] = rescaled(stored, dataset, frame)


def _slope_and_intercept(dataset: Any, frame: int) -> tuple[float, float]:
    group = functional_group(dataset, frame, "PixelValueTransformationSequence")
    return number(group, "RescaleSlope", 1) or 1, number(group, "RescaleIntercept", 0)


def padding_of(stored: Array, dataset: Any, frame: int, path: Path) -> Array | None:
    """Returns the mask of the pixels that are not part of the image, if any are (C.7.5.1.1.2)."""
    value, limit = dataset.get("PixelPaddingValue"), dataset.get("PixelPaddingRangeLimit")
    if not isinstance(value, int) or stored.ndim != 2 or stored.dtype.kind == "f":
        return None
    # Writers confuse US and SS, so -2000 and 63536 stand for the same 16 bits.
    ends = np.array([value, limit if isinstance(limit, int) else value])
    low, high = sorted(ends.astype(stored.dtype if stored.itemsize == 2 else int).tolist())
    bits = int(dataset.BitsStored) - (stored.dtype.kind == "i")
    if low < -(2**bits) or high >= 2**bits:  # it is written with bits that decoding clears
        [stored] = stored_frames(dataset, [frame], path, keep_unused_bits=True)
    padding = stored == low if low == high else (stored >= low) & (stored <= high)
    return padding if padding.any() else None
