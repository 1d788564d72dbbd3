"""Reads the pixels of a series or of a single image, in the scanner's units."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from medloom.io.files import UnusableFile
from medloom.io.formats.dicom.files import (
    frame_count,
    functional_group,
    number,
    opened,
    stored_frames,
    text,
)
from medloom.io.formats.dicom.series import Series
from medloom.io.formats.nifti import Scan, from_array
from medloom.io.volume import Array, check_pixels, claim_voxels


def _rescaled(stored: Array, dataset: Any, frame: int) -> Array:
    """Applies the frame's slope and intercept, which in PET differ between slices (C.11.1)."""
    from pydicom.pixels import apply_modality_lut

    if dataset.get("ModalityLUTSequence"):
        return apply_modality_lut(stored, dataset)
    group = functional_group(dataset, frame, "PixelValueTransformationSequence")
    slope, intercept = number(group, "RescaleSlope", 1) or 1, number(group, "RescaleIntercept", 0)
    return stored if (slope, intercept) == (1, 0) else stored * slope + intercept


def read_series(series: Series) -> Scan:
    indices_by_file = defaultdict(list)
    for index, file in enumerate(series.files):
        indices_by_file[file].append(index)
    voxels = None  # (slices, rows, columns)
    for file, indices in indices_by_file.items():
        frames = [series.frames[index] for index in indices]
        with opened(Path(file)) as dataset:
            decoded = stored_frames(dataset, frames, Path(file))
            for index, frame, stored in zip(indices, frames, decoded, strict=True):
                if voxels is None:
                    claim_voxels((len(series.files), *stored.shape), stored_bytes=1)
                    voxels = np.empty((len(series.files), *stored.shape), np.float32)
                voxels[index] = _rescaled(stored, dataset, frame)
            is_inverted = text(dataset, "PhotometricInterpretation") == "MONOCHROME1"
    assert voxels is not None and series.affine
    # PET is often displayed inverted, but its values must stay as they were measured.
    warnings = ["is MONOCHROME1, and is read as measured, not inverted."] * (
        is_inverted and series.modality not in ("PT", "NM")
    )
    return from_array(
        voxels.T, np.reshape(series.affine, (4, 4)), series.path, 1, [*series.warnings, *warnings]
    )


def read_image(path: Path) -> tuple[Array, tuple[float, float] | None, bool]:
    """Returns (H, W, C) pixels, their spacing, and whether the image is CT.

    White is the highest value, and no intensity window is applied.
    """
    from pydicom.pixels import apply_color_lut

    with opened(path) as dataset:
        if (frames := frame_count(dataset)) > 1:
            raise UnusableFile(path, f"holds {frames} frames. Save each as a separate file.")
        if "Rows" in dataset:
            check_pixels(path, dataset.Columns, dataset.Rows)
            claim_voxels((dataset.Columns, dataset.Rows))
        [stored] = stored_frames(dataset, [0], path)
        values = stored = stored.astype(stored.dtype.newbyteorder("="), copy=False)
        photometric = text(dataset, "PhotometricInterpretation")
        if photometric == "PALETTE COLOR":
            values = apply_color_lut(values, dataset)[..., :3]
        elif values.ndim == 2:
            values = _rescaled(values, dataset, 0)
            if photometric == "MONOCHROME1":
                lowest = -(2 ** (dataset.BitsStored - 1)) if dataset.PixelRepresentation else 0
                limits = np.array([lowest, lowest + 2**dataset.BitsStored - 1], stored.dtype)
                values = _rescaled(limits, dataset, 0).sum(dtype=values.dtype) - values
        if values.dtype.kind == "f" and np.array_equal(values, values.astype(np.int32)):
            values = values.astype(np.int32)
        measures = functional_group(dataset, 0, "PixelMeasuresSequence")
        pixel_spacing = measures.get("PixelSpacing") or dataset.get("ImagerPixelSpacing")
        is_pair = hasattr(pixel_spacing, "__len__") and len(pixel_spacing) == 2
        is_valid = is_pair and np.isfinite([*pixel_spacing]).all()
        spacing = (float(pixel_spacing[1]), float(pixel_spacing[0])) if is_valid else None
        is_ct = text(dataset, "Modality") == "CT" and values.ndim == 2 and values.itemsize > 1
    return np.atleast_3d(values), spacing, is_ct
