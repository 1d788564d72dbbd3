"""Voxel grids: aligning one with another, and interpolating between them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from medloom.io.files import UnusableFile
from medloom.io.volume import Array, Grid, Volume

OFF_GRID_VOXELS = 0.25
"""Tools round affines differently; beyond this share of a voxel, two files do not lie together."""


def on_grid_of(image: Volume, other: Volume, path: Path, orientation: str) -> Array:
    """The upright voxels of `other`, which must be the image's voxels in any axis order."""
    turned = other if other is image else other.reoriented_like(image.affine)
    if turned.grid.shape != image.grid.shape:
        unit = "pixels" if image.grid.is_single_slice else "voxels"
        raise _misfit(path, f"is {_size(turned.grid)} {unit}, but its scan is {_size(image.grid)}")
    _check_distance(turned.grid, image.grid, path)
    return Volume(turned.voxels, image.affine).reoriented(orientation).voxels


def box_in(scan: Grid, part: Volume, path: Path) -> tuple[tuple[slice, ...], Array]:
    """Where in the scan a part of a mask lies, and its voxels there."""
    part = part.reoriented_like(scan.affine)
    start = np.rint(np.linalg.solve(scan.affine, part.affine[:, 3]))
    moved = scan.affine.copy()
    moved[:, 3] = scan.affine @ start
    _check_distance(part.grid, Grid(part.grid.shape, moved), path)
    first = start[:3].astype(int)
    low, high = np.clip([first, first + part.grid.shape], 0, scan.shape)
    inside = part.voxels[0][*map(slice, low - first, np.maximum(high - first, low - first))]
    if (high <= low).any() or np.count_nonzero(inside) < np.count_nonzero(part.voxels):
        raise _misfit(path, "marks voxels that lie outside its scan")
    return tuple(map(slice, low, high)), inside


def _check_distance(grid: Grid, scan: Grid, path: Path) -> None:
    in_voxels = Grid(grid.shape, np.linalg.solve(scan.affine, grid.affine))
    if in_voxels.distance_mm(Grid(grid.shape, np.eye(4))) > OFF_GRID_VOXELS:
        apart = grid.distance_mm(scan)
        raise _misfit(path, f"lies {apart:.{0 if apart > 10 else 2}f} mm off its scan")


def _misfit(path: Path, fault: str) -> UnusableFile:
    return UnusableFile(path, f"{fault}. Export it again on the scan's grid.")


def _size(grid: Grid) -> str:
    return "x".join(map(str, grid.shape[: 2 if grid.is_single_slice else 3]))


def positions(of: Grid, within: Grid) -> list[Array]:
    """For each axis, where the voxels of one grid lie in another with parallel axes."""
    # Rounded, so that the origin's rounding errors, which depend on the axis order, drop out.
    matrix = np.linalg.solve(within.affine, of.affine)
    return [(np.arange(n) * matrix[i, i] + matrix[i, 3]).round(6) for i, n in enumerate(of.shape)]


def neighbours(places: Array, side: int) -> tuple[Array, Array, Array]:
    """The voxels below and above each place, and the upper one's weight; edges are repeated."""
    places = places.clip(0, side - 1)
    below = np.floor(places).astype(int)
    return below, np.ceil(places).astype(int), (places - below).astype(np.float32)


def interpolated(voxels: Array, places: Sequence[Array]) -> Array:
    """(C, X, Y, Z) voxels, read at these places along each axis."""
    for axis, own in enumerate(places, start=1):
        voxels = _interpolate(voxels, own, axis)
    return voxels


def _interpolate(voxels: Array, places: Array, axis: int) -> Array:
    if np.array_equal(places, np.arange(voxels.shape[axis])):
        return voxels
    below, above, weight = neighbours(places, voxels.shape[axis])
    lower, result = voxels.take(below, axis), voxels.take(above, axis)
    result -= lower
    result *= weight.reshape(-1, *[1] * (3 - axis))
    result += lower
    return result


def bounding_box(filled: Array) -> list[slice]:
    used = [np.flatnonzero(filled.any(axes)) for axes in ((1, 2), (0, 2), (0, 1))]
    return [slice(int(places[0]), int(places[-1]) + 1) for places in used]
