"""Alignment checks and linear interpolation between voxel grids."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from medloom.core.memory import claim_memory
from medloom.io.files import UnusableFile
from medloom.io.volume import Array, Grid, Volume

MAX_OFFSET_VOXELS = 0.25
"""The tolerance for misaligned grids, in voxels. Tools round affines differently."""


def aligned_voxels(image: Volume, other: Volume, path: Path, orientation: str) -> Array:
    """Returns the reoriented voxels of `other`, which must share the image's grid.

    The two may be stored in different axis orders.
    """
    aligned = other if other is image else other.reoriented_like(image.affine)
    if aligned.grid.shape != image.grid.shape:
        unit = "pixels" if image.grid.is_single_slice else "voxels"
        reason = f"is {_size(aligned.grid)} {unit}, but its scan is {_size(image.grid)}"
        raise _grid_error(path, reason, _lost_affine(other.grid, image.grid))
    _check_distance(aligned.grid, image.grid, path, _lost_affine(other.grid, image.grid))
    return Volume(aligned.voxels, image.affine).reoriented(orientation).voxels


def aligned_mask(image: Volume, mask: Volume, path: Path, orientation: str) -> Array:
    """Like `aligned_voxels`, but the mask may be cropped, and then gets background around it."""
    scan, shape = image.grid, mask.reoriented_like(image.affine).grid.shape
    if shape == scan.shape or scan.is_single_slice:
        return aligned_voxels(image, mask, path, orientation)
    # A mask that was cut or resized without updating its affine still starts where the scan does.
    starts_alike = np.allclose(mask.affine[:, 3], scan.affine[:, 3], atol=1e-3)
    is_resampled = not np.allclose(sorted(mask.grid.spacing_mm), sorted(scan.spacing_mm), 0.01)
    if starts_alike or is_resampled or _lost_affine(mask.grid, scan):
        return aligned_voxels(image, mask, path, orientation)
    claim_memory(len(mask.voxels) * math.prod(scan.shape) * mask.voxels.itemsize)
    voxels = np.zeros((len(mask.voxels), *scan.shape), mask.voxels.dtype)
    for channel, cropped in zip(voxels, mask.voxels, strict=True):
        box, inside = locate_in_scan(scan, Volume(cropped[None], mask.affine), path)
        channel[box] = inside
    return Volume(voxels, image.affine).reoriented(orientation).voxels


def locate_in_scan(scan: Grid, part: Volume, path: Path) -> tuple[tuple[slice, ...], Array]:
    """Returns the bounding box of a cropped mask in the scan, and the mask's voxels in that box."""
    part = part.reoriented_like(scan.affine)
    start = np.rint(np.linalg.solve(scan.affine, part.affine[:, 3]))
    shifted = scan.affine.copy()
    shifted[:, 3] = scan.affine @ start
    _check_distance(part.grid, Grid(part.grid.shape, shifted), path)
    first = start[:3].astype(int)
    low, high = np.clip([first, first + part.grid.shape], 0, scan.shape)
    inside = part.voxels[0][*map(slice, low - first, np.maximum(high - first, low - first))]
    if (high <= low).any() or np.count_nonzero(inside) < np.count_nonzero(part.voxels):
        raise _grid_error(path, "marks voxels that lie outside its scan")
    return tuple(map(slice, low, high)), inside


def _check_distance(grid: Grid, scan: Grid, path: Path, is_lost: bool = False) -> None:
    in_voxels = Grid(grid.shape, np.linalg.solve(scan.affine, grid.affine))
    if in_voxels.distance_mm(Grid(grid.shape, np.eye(4))) > MAX_OFFSET_VOXELS:
        distance_mm = grid.distance_mm(scan)
        decimals = 0 if distance_mm > 10 else 2
        raise _grid_error(path, f"lies {distance_mm:.{decimals}f} mm off its scan", is_lost)


def _lost_affine(grid: Grid, scan: Grid) -> bool:
    """Returns whether a file has only a default affine, while its scan has a real one."""

    def is_default(candidate: Grid) -> bool:
        axes, origin = candidate.affine[:3, :3], candidate.affine[:3, 3]
        centred = -axes @ (np.array(candidate.shape) - 1) / 2  # a NIfTI without qform and sform
        is_diagonal = np.count_nonzero(axes) == np.count_nonzero(axes.diagonal())
        return is_diagonal and (not origin.any() or np.allclose(origin, centred))

    if not is_default(grid):
        return False
    return not is_default(scan) or grid.spacing_mm == (1, 1, 1) != scan.spacing_mm


def _grid_error(path: Path, reason: str, is_lost: bool = False) -> UnusableFile:
    if is_lost:
        return UnusableFile(
            path,
            f"{reason}: it seems to have lost its affine (position and orientation), as it has "
            "only a default one. Save it again on the scan's grid, with the scan's affine.",
        )
    return UnusableFile(path, f"{reason}. Export it again on the scan's grid.")


def _size(grid: Grid) -> str:
    return "x".join(map(str, grid.shape[: 2 if grid.is_single_slice else 3]))


def positions(of: Grid, within: Grid) -> list[Array]:
    """Returns the voxel coordinates of `of` in `within`, per axis. Their axes must be parallel."""
    # Rounding removes floating-point errors of the origin, which depend on the axis order.
    matrix = np.linalg.solve(within.affine, of.affine)
    return [(np.arange(n) * matrix[i, i] + matrix[i, 3]).round(6) for i, n in enumerate(of.shape)]


def neighbours(coordinates: Array, size: int) -> tuple[Array, Array, Array]:
    """Returns the voxel indices below and above each coordinate, and the upper voxel's weight.

    Coordinates outside the axis are clamped to its ends.
    """
    coordinates = coordinates.clip(0, size - 1)
    below = np.floor(coordinates).astype(int)
    return below, np.ceil(coordinates).astype(int), (coordinates - below).astype(np.float32)


def interpolated(voxels: Array, coordinates: Sequence[Array]) -> Array:
    """Interpolates (C, X, Y, Z) voxels linearly at the given coordinates along each axis."""
    for axis, along_axis in enumerate(coordinates, start=1):
        voxels = _interpolate(voxels, along_axis, axis)
    return voxels


def _interpolate(voxels: Array, coordinates: Array, axis: int) -> Array:
    if np.array_equal(coordinates, np.arange(voxels.shape[axis])):
        return voxels
    below, above, weight = neighbours(coordinates, voxels.shape[axis])
    claim_memory(2 * voxels.nbytes // voxels.shape[axis] * len(coordinates))
    lower, result = voxels.take(below, axis), voxels.take(above, axis)
    result -= lower
    result *= weight.reshape(-1, *[1] * (3 - axis))
    result += lower
    return result


def bounding_box(mask: Array) -> list[slice]:
    """Returns the box around the voxels that are not 0, of which there must be some."""
    plane: Any = mask.any(2)
    x, y = _span(plane.any(1)), _span(plane.any(0))
    return [x, y, _span(mask[x, y].any((0, 1)))]


def _span(occupied: ArrayLike) -> slice:
    indices = np.flatnonzero(occupied)
    return slice(int(indices[0]), int(indices[-1]) + 1)
