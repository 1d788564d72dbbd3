"""The greyscale pipeline of an X-ray: stored bits, VOI window or LUT, and presentation shape."""

import struct
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from medloom.io.formats.dicom.files import decimals, functional_group, text
from medloom.io.formats.dicom.values import rescaled
from medloom.io.volume import Array

MEASURED = ("CT", "MR", "PT", "NM")
"""The slices of these modalities keep their values, as their volumes do."""
_USUAL_DEPTHS = (8, 10, 12, 14, 16)


@dataclass(frozen=True)
class Display:
    """Shows an image on demand, since checking a data set needs only a few pixels of each."""

    stored: Array
    padding: Array | None
    lowest: int
    table: Array
    """The grey of each stored value from `lowest` up: uint8 for 8 bits, else float32 in 0 to 1."""
    warnings: tuple[str, ...]

    def pixels(self, rows: int = 1, columns: int = 1) -> Array:
        """Returns the (H, W, 1) image at these strides. Padding is black."""
        indices = np.subtract(self.stored[::rows, ::columns], self.lowest, dtype=np.intp)
        grey = self.table.take(indices, mode="clip")
        if self.padding is not None:
            grey[self.padding[::rows, ::columns]] = 0
        return grey[..., None]


def display_of(dataset: Any, stored: Array, padding: Array | None) -> Display | None:
    """Returns None for an image that has no such pipeline."""
    photometric = text(dataset, "PhotometricInterpretation")
    is_grey = photometric.startswith("MONOCHROME") and stored.ndim == 2 and stored.itemsize <= 2
    if not is_grey or text(dataset, "Modality") in MEASURED:
        return None
    content = stored if padding is None else stored[~padding]
    inputs, warnings = np.arange(int(content.min()), int(content.max()) + 1), []
    try:
        grey = _values_of_interest(dataset, rescaled(inputs, dataset, 0))
    except (ValueError, TypeError, LookupError, NotImplementedError, struct.error):
        grey = None
        warnings.append("has an invalid VOI window or LUT, and is read without it.")
    if grey is not None and len(inputs) > 1 and not np.ptp(grey):
        grey = None
        warnings.append("would be blank in its VOI window or LUT, and is read without it.")
    if grey is None:
        grey = _full_range(dataset, inputs)
    # In a valid file, both attributes state the same, single inversion (C.8.11.3.1.2).
    shape, is_inverse = text(dataset, "PresentationLUTShape"), photometric == "MONOCHROME1"
    if shape in ("IDENTITY", "INVERSE") and is_inverse != (shape == "INVERSE"):
        is_inverse = not is_inverse
        warnings.append(
            f"is {photometric}, but its PresentationLUTShape is {shape}, which is followed. "
            "Check that it is not shown as a negative."
        )
    grey = (1 - grey if is_inverse else grey).clip(0, 1)
    table = np.rint(grey * 255).astype(np.uint8) if stored.itemsize == 1 else np.float32(grey)
    return Display(stored, padding, int(inputs[0]), np.asarray(table), tuple(warnings))


def _values_of_interest(dataset: Any, values: Array) -> Array | None:
    """Applies the first VOI LUT or else the first window, to 0..1 (C.11.2)."""
    from pydicom import Dataset
    from pydicom.pixels import apply_voi, apply_windowing

    group = functional_group(dataset, 0, "FrameVOILUTSequence")
    if (luts := group.get("VOILUTSequence")) and luts[0].get("LUTData") is not None:
        count, first, bits = luts[0].LUTDescriptor
        luts[0].LUTDescriptor = [count, first, 16]  # pydicom would index 8-bit entries in 8 bits
        voi: Any = Dataset()
        voi.file_meta, voi.VOILUTSequence = dataset.file_meta, luts
        table = apply_voi(first + np.arange(count or 2**16), voi)
        indices = np.rint(values).astype(int) - first
        return table.take(indices, mode="clip") / _white(bits, int(table.max()))
    centres, widths = decimals(group, "WindowCenter"), decimals(group, "WindowWidth")
    if not (centres and widths):
        return None
    window = _window(centres[0], widths[0], text(group, "VOILUTFunction") or "LINEAR")
    if not np.isfinite(grey := apply_windowing(values, window)).all():
        raise ValueError("the window is not a number")
    return grey


@lru_cache(maxsize=64)
def _window(centre: float, width: float, function: str) -> Any:
    from pydicom import Dataset

    window: Any = Dataset()
    window.WindowCenter, window.WindowWidth, window.VOILUTFunction = centre, width, function
    # pydicom's output has the range of the stored bits, which for one bit is 0 to 1.
    window.BitsStored, window.PixelRepresentation = 1, 0
    window.PhotometricInterpretation = "MONOCHROME2"
    return window


def _white(bits: int, highest: int) -> int:
    """Writers also declare 16 bits for data of fewer, so there the values decide."""
    depths = _USUAL_DEPTHS if bits >= 16 or highest >= 2**bits else (bits,)
    return next(2**depth - 1 for depth in depths if highest < 2**depth)


def _full_range(dataset: Any, inputs: Array) -> Array:
    """Maps all the values that the stored bits can hold to 0..1."""
    values, bits = rescaled(inputs, dataset, 0), int(dataset.BitsStored)
    if luts := dataset.get("ModalityLUTSequence"):
        return values / _white(luts[0].LUTDescriptor[2], int(values.max()))
    if dataset.PixelRepresentation and bits < 16:
        limits = [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1]
    elif inputs[0] < 0:
        limits = [inputs[0], max(inputs[-1], inputs[0] + 1)]
    else:
        limits = [0, _white(bits, inputs[-1])]
    low, high = np.sort(rescaled(np.array(limits), dataset, 0))
    return (values - low) / (high - low)
