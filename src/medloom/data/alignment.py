"""Laying one file's voxels on another's, which may be stored in another order."""

from pathlib import Path

import numpy as np

from medloom.io.files import UnusableFile
from medloom.io.volume import Array, Grid, Volume

OFF_GRID_VOXELS = 0.25
"""Tools round affines differently; beyond this share of a voxel, two files do not lie together."""


def on_grid_of(image: Volume, other: Volume, path: Path, orientation: str) -> Array:
    """The upright voxels of `other`, which must be the image's voxels in any axis order."""
    turned = other if other is image else other.turned_like(image.affine)
    if turned.grid.shape != image.grid.shape:
        unit = "pixels" if image.grid.is_flat else "voxels"
        raise _misfit(path, f"is {_size(turned.grid)} {unit}, but its scan is {_size(image.grid)}")
    _check_distance(turned.grid, image.grid, path)
    return Volume(turned.voxels, image.affine).upright(orientation).voxels


def box_in(scan: Grid, part: Volume, path: Path) -> tuple[tuple[slice, ...], Array]:
    """Where in the scan a part of a mask lies, and its voxels there."""
    part = part.turned_like(scan.affine)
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
    return "x".join(map(str, grid.shape[: 2 if grid.is_flat else 3]))
