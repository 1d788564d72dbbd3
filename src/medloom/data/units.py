"""Checks that a scan's values are in the units that its modality implies."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from medloom.data.cases import Problem
from medloom.io.formats.dicom.pixels import PetScan
from medloom.io.formats.dicom.suv import SUV
from medloom.io.formats.nifti import Scan
from medloom.io.formats.sat_arrays import is_converted
from medloom.io.volume import Array

AIR_AND_FAT_HU = (-1100, -50)
MAX_SUV = 1000
"""Even an injection site stays below this, and activity in Bq/mL goes far above it."""
MAX_USUAL_SUV = 100
_SAMPLES_PER_AXIS = 48


def _sample(values: Array) -> Array:
    return values[*(slice(None, None, 1 + side // _SAMPLES_PER_AXIS) for side in values.shape)]


def is_hounsfield(values: Array) -> bool:
    """Nearly every CT holds air or fat. Without its intercept, or once normalised, it has none."""
    sample = _sample(values)

    def fraction(low: float, high: float) -> float:
        return float(np.mean((sample > low) & (sample < high)))

    has_intercept_twice = fraction(-np.inf, -1500) > 0.1 and fraction(-300, np.inf) < 0.01
    # Padding can pass for air, but then soft tissue near 1000 gives a missing intercept away.
    has_shifted_tissue = fraction(900, 1150) > max(0.1, 4 * fraction(-900, -50))
    return fraction(*AIR_AND_FAT_HU) > 0.001 and not (has_intercept_twice or has_shifted_tissue)


def _is_plainly_suv(values: Array) -> bool:
    low, high = np.quantile(_sample(values), (0.01, 0.99))
    return bool(low > -1 and high < MAX_USUAL_SUV)


def hounsfield_warnings(
    voxels: Array, modalities: Sequence[str], paths: Sequence[Path]
) -> list[Problem]:
    """Takes (C, X, Y, Z) voxels, with one path for each channel or one for all."""
    channels = [index for index, modality in enumerate(modalities) if modality == "ct"]
    suspects = [index for index in channels if not is_hounsfield(voxels[index])]
    if len(suspects) < len(channels):
        # In nnU-Net, `CT` names a normalisation, which PET/CT data sets also choose for SUV.
        suspects = [index for index in suspects if not _is_plainly_suv(voxels[index])]
    return [
        Problem(
            paths[index % len(paths)],
            "warning",
            f"is taken as CT, but its values, {voxels[index].min():,.5g} to "
            f"{voxels[index].max():,.5g}, do not look like Hounsfield units, in which air is "
            "-1000 and water 0. Export it with its rescale intercept applied once, and without "
            "normalisation.",
        )
        for index in suspects
        if not is_converted(paths[0])
    ]


def pet_units(scans: Sequence[Scan], voxels: Array, modalities: Sequence[str]) -> str:
    """Returns the units of the first PET channel, if any. Only DICOM states them."""
    if stated := [scan.units for scan in scans if isinstance(scan, PetScan)]:
        return stated[0]
    if "pet" not in modalities:
        return ""
    return SUV if voxels[modalities.index("pet")].max() < MAX_SUV else "BQML"
