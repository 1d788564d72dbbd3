"""From a scan to a network's input: resample, trim, normalise. The affine follows along."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from medloom.core.settings import Spacing, resolved
from medloom.data.grids import bounding_box, interpolated, positions
from medloom.data.settings import IntensityWindow, PreprocessingSettings
from medloom.io.files import UnusableFile
from medloom.io.formats.sat_arrays import is_converted
from medloom.io.volume import MAX_VOXELS, Array, Grid, Volume

CLIPPED_HU = (-500, 1000)
CLIPPED_PERCENTILES = (0.5, 99.5)


def preprocess_volume(
    image: Volume, modalities: Sequence[str], settings: PreprocessingSettings, path: Path
) -> Volume:
    """An upright image, ready for the network; `path` names it in messages."""
    channels = [settings.modalities[modality] for modality in modalities]
    intensities = [channel.intensity for channel in channels]
    if is_converted(path):
        if any(intensity != "clipped" for intensity in intensities):
            raise UnusableFile(
                path, "is already normalised in SAT's way, which this model is not. Give the scan."
            )
        return _resampled(image, resolved(channels[0].spacing_mm), path)
    windowed = any(intensity != "zscore" for intensity in intensities)
    # Zeros go first, or they would blur into the edge. A window's border goes last, as published.
    if settings.trim and not windowed:
        image = _trimmed(image, intensities)
    image = _resampled(image, resolved(channels[0].spacing_mm), path)
    if settings.trim and windowed:
        image = _trimmed(image, intensities)

    # A copy in one memory order, so that sums round alike however the file was stored.
    voxels = np.array(image.voxels, order="C")
    for values, intensity, modality in zip(voxels, intensities, modalities, strict=True):
        if intensity == "clipped":
            bounds = CLIPPED_HU if modality == "ct" else np.percentile(values, CLIPPED_PERCENTILES)
            values.clip(*bounds, out=values)
        if isinstance(intensity, IntensityWindow):
            values.clip(intensity.low, intensity.high, out=values)
            values -= intensity.mean
            values /= intensity.std
        else:
            values -= values.mean(dtype=np.float64)
            values /= values.std() or 1
    return Volume(voxels, image.affine)


def _trimmed(image: Volume, intensities: Sequence[IntensityWindow | str]) -> Volume:
    filled = np.zeros(image.grid.shape, bool)
    for values, intensity in zip(image.voxels, intensities, strict=True):
        floor = intensity.low if isinstance(intensity, IntensityWindow) else 0
        filled |= values != 0 if intensity == "zscore" else values > floor
    if not filled.any():
        return image
    box, affine = bounding_box(filled), image.affine.copy()
    affine[:, 3] = affine @ [*(side.start for side in box), 1]
    return Volume(image.voxels[:, *box], affine)


def _resampled(image: Volume, spacing_mm: Spacing, path: Path) -> Volume:
    grid, voxels = _respaced(image.grid, spacing_mm), image.voxels
    if math.prod(grid.shape) * len(voxels) > MAX_VOXELS:
        raise UnusableFile(
            path,
            f"would have {grid.shape} voxels at a spacing of {spacing_mm} mm, more than "
            f"{MAX_VOXELS:,}. Check the voxel size in its header, or choose a coarser spacing.",
        )
    return Volume(interpolated(voxels, positions(grid, image.grid)), grid.affine)


def resample_mask(mask: Array, grid: Grid, prepared: Grid) -> Array:
    nearest = [
        np.rint(places).clip(0, side - 1).astype(int)
        for places, side in zip(positions(prepared, grid), grid.shape, strict=True)
    ]
    return mask[np.ix_(*nearest)]


def _respaced(grid: Grid, spacing_mm: Spacing) -> Grid:
    """MONAI's convention, which the published models were trained with: voxel 0 stays in place."""
    zoom = np.divide(spacing_mm, grid.spacing_mm)
    zoom[abs(zoom - 1) < 1e-3] = 1
    x, y, z = np.rint(((np.array(grid.shape) - 1) / zoom).round(4) + 1).astype(int).tolist()
    return Grid((x, y, z), grid.affine * [*zoom, 1])
