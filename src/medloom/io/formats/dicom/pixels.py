"""The pixels of a series or of one image, in the scanner's units."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from medloom.io.files import UnusableFile
from medloom.io.formats.dicom.decoding import stored_frames
from medloom.io.formats.dicom.files import frame_count, group_of, number, opened, text
from medloom.io.formats.dicom.series import Series
from medloom.io.formats.nifti import Scan, from_array
from medloom.io.volume import Array, check_pixels


def _rescaled(stored: Array, dataset: Any, frame: int) -> Array:
    """By the frame's own slope and intercept: in PET they differ from slice to slice (C.11.1)."""
    from pydicom.pixels import apply_modality_lut

    if dataset.get("ModalityLUTSequence"):
        return apply_modality_lut(stored, dataset)
    own = group_of(dataset, frame, "PixelValueTransformationSequence")
    slope, intercept = number(own, "RescaleSlope", 1) or 1, number(own, "RescaleIntercept", 0)
    return stored if (slope, intercept) == (1, 0) else stored * slope + intercept


def read_series(series: Series) -> Scan:
    places = defaultdict(list)
    for place, file in enumerate(series.files):
        places[file].append(place)
    voxels = None  # (slices, rows, columns)
    for file, own in places.items():
        frames = [series.frames[place] for place in own]
        with opened(Path(file)) as dataset:
            decoded = stored_frames(dataset, frames, Path(file))
            for place, frame, stored in zip(own, frames, decoded, strict=True):
                if voxels is None:
                    voxels = np.empty((len(series.files), *stored.shape), np.float32)
                voxels[place] = _rescaled(stored, dataset, frame)
            is_inverted = text(dataset, "PhotometricInterpretation") == "MONOCHROME1"
    assert voxels is not None and series.affine
    # PET is often shown so, and its values must stay as they were measured.
    doubts = ["is MONOCHROME1, and is read as measured, not inverted."] * (
        is_inverted and series.modality not in ("PT", "NM")
    )
    return from_array(
        voxels.T, np.reshape(series.affine, (4, 4)), series.path, 1, [*series.doubts, *doubts]
    )


def read_image(path: Path) -> tuple[Array, tuple[float, float] | None, bool]:
    """(H, W, C) with white as the highest and with no window, its spacing, and whether it is CT."""
    from pydicom.pixels import apply_color_lut

    with opened(path) as dataset:
        if (frames := frame_count(dataset)) > 1:
            raise UnusableFile(path, f"holds {frames} frames. Save each as a file of its own.")
        if "Rows" in dataset:
            check_pixels(path, dataset.Columns, dataset.Rows)
        [stored] = stored_frames(dataset, [0], path)
        values = stored = stored.astype(stored.dtype.newbyteorder("="), copy=False)
        shown_as = text(dataset, "PhotometricInterpretation")
        if shown_as == "PALETTE COLOR":
            values = apply_color_lut(values, dataset)[..., :3]
        elif values.ndim == 2:
            values = _rescaled(values, dataset, 0)
            if shown_as == "MONOCHROME1":
                lowest = -(2 ** (dataset.BitsStored - 1)) if dataset.PixelRepresentation else 0
                ends = np.array([lowest, lowest + 2**dataset.BitsStored - 1], stored.dtype)
                values = _rescaled(ends, dataset, 0).sum(dtype=values.dtype) - values
        if values.dtype.kind == "f" and np.array_equal(values, values.astype(np.int32)):
            values = values.astype(np.int32)
        measures = group_of(dataset, 0, "PixelMeasuresSequence")
        given = measures.get("PixelSpacing") or dataset.get("ImagerPixelSpacing")
        is_finite = hasattr(given, "__len__") and len(given) == 2 and np.isfinite([*given]).all()
        spacing = (float(given[1]), float(given[0])) if is_finite else None
        is_ct = text(dataset, "Modality") == "CT" and values.ndim == 2 and values.itemsize > 1
    return np.atleast_3d(values), spacing, is_ct
