"""Reads the pixels of a series or of a single image, in the modality's units."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from medloom.io.files import UnusableFile
from medloom.io.formats.dicom import suv
from medloom.io.formats.dicom.display import Display, display_of
from medloom.io.formats.dicom.files import (
    frame_count,
    functional_group,
    opened,
    stored_frames,
    text,
)
from medloom.io.formats.dicom.headers import is_mosaic, mosaic_error
from medloom.io.formats.dicom.series import Series
from medloom.io.formats.dicom.spacing import resample_slices
from medloom.io.formats.dicom.values import Intensities, padding_of, rescale_into, rescaled
from medloom.io.formats.nifti import Scan, from_array
from medloom.io.volume import Array, check_pixels, claim_voxels

_AIR_HU = -1000


@dataclass(frozen=True)
class PetScan(Scan):
    units: str = ""
    """`SUV`, or else the units that the header states."""


def read_series(series: Series, intensities: Intensities = "standard") -> Scan:
    indices_by_file = defaultdict(list)
    for index, file in enumerate(series.files):
        indices_by_file[file].append(index)
    voxels = None  # (slices, rows, columns)
    is_standard, is_padded = intensities == "standard", False
    pet: dict[int, suv.Attributes] = {}
    for file, indices in indices_by_file.items():
        frames = [series.frames[index] for index in indices]
        with opened(path := Path(file)) as dataset:
            decoded = stored_frames(dataset, frames, path)
            for index, frame, stored in zip(indices, frames, decoded, strict=True):
                if voxels is None:
                    count = len(series.files) + round(max(series.uneven_indices, default=0))
                    claim_voxels((count, *stored.shape), stored_bytes=1)
                    voxels = np.empty((len(series.files), *stored.shape), np.float32)
                rescale_into(voxels[index], stored, dataset, frame)
                padding = padding_of(stored, dataset, frame, path) if is_standard else None
                if padding is not None and _must_fill(voxels[index], padding, series.modality):
                    voxels[index][padding], is_padded = np.inf, True
            if series.modality == "PT":
                pet |= dict.fromkeys(indices, suv.pet_attributes(dataset))
            is_inverted = text(dataset, "PhotometricInterpretation") == "MONOCHROME1"
    assert voxels is not None and series.affine
    # PET is often displayed inverted, but its values must stay as they were measured.
    warnings = ["is MONOCHROME1, and is read as measured, not inverted."] * (
        is_inverted and series.modality not in ("PT", "NM")
    )
    units = suv.units_of(pet[0]) if pet else ""
    if pet and is_standard:
        try:
            factors = suv.suv_factors([pet[index] for index in range(len(voxels))])
            voxels *= np.array(factors, np.float32)[:, None, None]
            units = suv.SUV
        except suv.NoSuv as reason:
            warnings.append(f"stays in {units}, and is not converted to SUV, since {reason}.")
    if is_padded:
        lowest = voxels.min()
        for plane in voxels:
            plane[plane == np.inf] = lowest
    if series.uneven_indices:
        voxels = resample_slices(voxels, series.uneven_indices)
    scan = from_array(
        voxels.T, np.reshape(series.affine, (4, 4)), series.path, 1, [*series.warnings, *warnings]
    )
    return PetScan(**vars(scan), units=units) if pet else scan


def _must_fill(values: Array, padding: Array, modality: str) -> bool:
    """Outside CT, padding with zeros is the usual background, which foreground cropping needs."""
    return modality == "CT" or bool(values[padding].any())


def read_image(
    path: Path, intensities: Intensities = "standard"
) -> tuple[Array, tuple[float, float] | None, bool, Display | None]:
    """Returns (H, W, C) pixels, their spacing, whether the image is CT, and how it is displayed.

    In the pixels, white is the highest value, and no intensity window is applied.
    """
    from pydicom.pixels import apply_color_lut

    with opened(path) as dataset:
        if (frames := frame_count(dataset)) > 1:
            raise UnusableFile(path, f"holds {frames} frames. Save each as a separate file.")
        if is_mosaic(text(dataset, "ImageType"), bool(dataset.get("ImagePositionPatient"))):
            raise mosaic_error(path)
        if "Rows" in dataset:
            check_pixels(path, dataset.Columns, dataset.Rows)
            claim_voxels((dataset.Columns, dataset.Rows))
        [stored] = stored_frames(dataset, [0], path)
        values = stored = stored.astype(stored.dtype.newbyteorder("="), copy=False)
        photometric = text(dataset, "PhotometricInterpretation")
        if photometric == "PALETTE COLOR":
            values = apply_color_lut(values, dataset)[..., :3]
        elif values.ndim == 2:
            values = rescaled(values, dataset, 0)
            if photometric == "MONOCHROME1":
                lowest = -(2 ** (dataset.BitsStored - 1)) if dataset.PixelRepresentation else 0
                limits = np.array([lowest, lowest + 2**dataset.BitsStored - 1], stored.dtype)
                values = rescaled(limits, dataset, 0).sum(dtype=values.dtype) - values
        display, modality = None, text(dataset, "Modality")
        if intensities == "standard" and photometric != "PALETTE COLOR":
            padding = padding_of(stored, dataset, 0, path)
            if padding is not None and padding.all():
                values = np.full(values.shape, _AIR_HU if modality == "CT" else 0, np.int16)
            else:
                if padding is not None and _must_fill(values, padding, modality):
                    values = np.where(padding, values[~padding].min(), values)
                display = display_of(dataset, stored, padding)
        if values.dtype.kind == "f" and np.array_equal(values, values.astype(np.int32)):
            values = values.astype(np.int32)
        measures = functional_group(dataset, 0, "PixelMeasuresSequence")
        pixel_spacing = measures.get("PixelSpacing") or dataset.get("ImagerPixelSpacing")
        is_pair = hasattr(pixel_spacing, "__len__") and len(pixel_spacing) == 2
        is_valid = is_pair and np.isfinite([*pixel_spacing]).all()
        spacing = (float(pixel_spacing[1]), float(pixel_spacing[0])) if is_valid else None
        is_ct = modality == "CT" and values.ndim == 2 and values.itemsize > 1
    return np.atleast_3d(values), spacing, is_ct, display
