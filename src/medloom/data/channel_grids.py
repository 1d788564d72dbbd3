"""Brings a scan's channels onto the grid of the first, as PET onto its CT."""

import math
from pathlib import Path

import numpy as np

from medloom.core.memory import claim_memory
from medloom.data.cases import Case, Problem
from medloom.data.grids import aligned_voxels, interpolated, positions
from medloom.io.files import UnusableFile, pretty_path
from medloom.io.formats.nifti import Scan
from medloom.io.volume import Array, Grid, Volume

RESAMPLED = "lies on another grid than the first channel of its case, and is resampled to that."
MIN_OVERLAP = 0.1
"""The fraction of the smaller field of view that two channels must share."""
_OVERLAP_SAMPLES = 16


def on_first_grid(
    case: Case, path: Path, scan: Scan, first: Scan, warnings: list[Problem]
) -> Array:
    """Returns a channel's reoriented voxels, which must be finite, on the grid of `first`."""
    try:
        return aligned_voxels(first.volume, scan.volume, path, case.orientation)
    except UnusableFile:
        # Arrays in memory share one affine, which then says nothing about their alignment.
        shares_affine = not path.exists() and np.allclose(scan.volume.affine, first.volume.affine)
        if shares_affine or not (_is_positioned(scan) and _is_positioned(first)):
            raise
    frames = {
        series.frame_of_reference
        for series in map(case.series_of, (path, case.images[0]))
        if series
    }
    other, remedy = pretty_path(case.place), "Register the two, and give them on one grid."
    if len(frames - {""}) > 1:
        problem = f"has another grid and another frame of reference than its first channel, {other}"
        raise UnusableFile(path, f"{problem}. {remedy}")
    grids = scan.volume.grid, first.volume.grid
    if (overlap := max(_fraction_inside(*grids), _fraction_inside(*grids[::-1]))) < MIN_OVERLAP:
        problem = "hardly overlaps" if overlap else "does not overlap"
        raise UnusableFile(path, f"{problem} its first channel, {other}. {remedy}")
    warnings.append(Problem(path, "warning", RESAMPLED))
    target = first.volume.reoriented(case.orientation).grid
    return resampled(scan.volume.reoriented_like(target.affine), target)


def _is_positioned(scan: Scan) -> bool:
    """A tool that loses a scan's geometry leaves no affine, or the identity."""
    has_affine = scan.header["sform_code"] or scan.header["qform_code"]
    return bool(has_affine) and not np.allclose(np.abs(scan.volume.affine), np.eye(4))


def _is_inside(coordinates: Array, size: Array | int) -> Array:
    return (coordinates >= -0.5) & (coordinates <= size - 0.5)


def _fraction_inside(grid: Grid, other: Grid) -> float:
    fractions = (np.indices((_OVERLAP_SAMPLES,) * 3).reshape(3, -1).T + 0.5) / _OVERLAP_SAMPLES
    matrix = np.linalg.solve(other.affine, grid.affine)
    coordinates = (fractions * grid.shape - 0.5) @ matrix[:3, :3].T + matrix[:3, 3]
    return float(_is_inside(coordinates, np.array(other.shape)).all(1).mean())


def resampled(volume: Volume, target: Grid) -> Array:
    """Interpolates linearly. Outside its field of view, the volume has its lowest value."""
    matrix, lowest = np.linalg.solve(volume.affine, target.affine), volume.voxels.min()
    claim_memory(5 * math.prod(target.shape) * len(volume.voxels))
    shear = np.abs(matrix[:3, :3] - np.diag(np.diag(matrix)[:3])) @ target.shape
    if shear.max() < 0.01:  # parallel axes are interpolated one by one, which is much faster
        coordinates = positions(target, volume.grid)
        voxels = np.require(interpolated(volume.voxels, coordinates), requirements="O")
        for axis, (along, size) in enumerate(zip(coordinates, volume.grid.shape, strict=True)):
            np.moveaxis(voxels, axis + 1, 0)[~_is_inside(along, size)] = lowest
        return voxels
    from scipy.ndimage import affine_transform

    def transform(values: Array, order: int, mode: str) -> Array:
        return affine_transform(values, matrix, output_shape=target.shape, order=order, mode=mode)

    voxels = np.stack([transform(channel, 1, "nearest") for channel in volume.voxels])
    voxels[:, transform(np.ones(volume.grid.shape, np.uint8), 0, "grid-constant") == 0] = lowest
    return voxels
