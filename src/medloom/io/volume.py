"""Volumes and grids. A volume is voxels plus an affine, so geometry stays with the array."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from medloom.core.memory import claim_memory
from medloom.io.files import UnusableFile

Array = NDArray[Any]

RAS = "RAS"
MAX_VOXELS = 2**31
"""The maximum size of a scan, over all its channels: 8 GiB as float32."""


MAX_PIXELS = 178_956_970
"""The maximum size of a 2D image, which is also Pillow's limit."""

IMAGE_THICKNESS_MM = 999.0
"""A 2D image is stored as one slice this thick, so that nothing rotates or pools across it."""

THICK_SLICE_RATIO = 2
"""Slices are thick if they are at least this many times as far apart as their pixels."""

LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
"""Converts between LPS (DICOM, ITK) and RAS (NIfTI) coordinates, in either direction."""


def is_single_slice(spacing_mm: tuple[float, float, float]) -> bool:
    return spacing_mm[2] == IMAGE_THICKNESS_MM


def slice_axis_of(spacing_mm: Sequence[float]) -> int | None:
    """Returns the axis across the slices of a thick-slice scan, and None for any other scan."""
    _, middle, coarsest = sorted(spacing_mm)
    return [*spacing_mm].index(coarsest) if coarsest >= THICK_SLICE_RATIO * middle else None


def left_right_axis(orientation: str) -> int:
    return orientation.replace("L", "R").index("R")


def is_orientation(code: str) -> bool:
    return len(code) == 3 and all({*pair} & {*code} for pair in ("RL", "AP", "SI"))


@dataclass(frozen=True)
class Grid:
    """The shape of a voxel array and its position in patient coordinates."""

    shape: tuple[int, int, int]
    affine: Array
    """The 4 × 4 matrix from voxel indices to RAS coordinates in millimetres."""

    @property
    def spacing_mm(self) -> tuple[float, float, float]:
        x, y, z = np.linalg.norm(self.affine[:3, :3], axis=0).tolist()
        return x, y, z

    @property
    def is_single_slice(self) -> bool:
        """Whether this is a 2D image, whose spacing is then in pixels."""
        return is_single_slice(self.spacing_mm)

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    def blank(self) -> "Volume":
        """Returns a volume of zeros on this grid, which takes no memory."""
        return Volume(np.broadcast_to(np.float32(0), (1, *self.shape)), self.affine)

    def distance_mm(self, other: "Grid") -> float:
        """Returns the largest distance between matching corners of two grids of the same shape."""
        corners = np.indices((2, 2, 2)).reshape(3, -1) * (np.array(self.shape)[:, None] - 1)
        offsets = (self.affine - other.affine)[:3] @ np.vstack([corners, np.ones(8)])
        return float(np.linalg.norm(offsets, axis=0).max())


@dataclass(frozen=True)
class Volume:
    voxels: Array
    """(C, X, Y, Z)"""
    affine: Array

    @property
    def grid(self) -> Grid:
        _, x, y, z = self.voxels.shape
        return Grid((x, y, z), self.affine)

    def reoriented(self, orientation: str = RAS) -> "Volume":
        """Permutes and flips the axes to `orientation`, whose letters say where each points."""
        return self.reoriented_like(_affine_of(orientation))

    def with_slices_along(self, axis: int, orientation: str = RAS) -> "Volume":
        """Permutes and flips a reoriented thick-slice scan, so that `axis` crosses its slices.

        The axes within a slice are those that would be nearest to `orientation` if the scan were
        aligned with that axis by the smallest rotation. No voxel is interpolated.
        """
        from scipy.spatial.transform import Rotation

        if (current := slice_axis_of(self.grid.spacing_mm)) is None:
            return self
        target, normal = _affine_of(orientation), self.affine[:3, current]
        is_reversed = normal @ target[:3, axis] < -1e-3 * np.linalg.norm(normal)
        tilt, _ = Rotation.align_vectors(-normal if is_reversed else normal, target[:3, axis])
        target[:3, :3] = tilt.as_matrix() @ target[:3, :3]
        return self.reoriented_like(target)

    def reoriented_like(self, affine: Array) -> "Volume":
        """Permutes and flips the axes to match the orientation of another affine."""
        from nibabel import orientations

        transform = _orientation_transform(
            *(np.float64(matrix[:3, :3]).tobytes() for matrix in (self.affine, affine))
        )
        voxels = orientations.apply_orientation(np.moveaxis(self.voxels, 0, -1), transform)
        new_affine = self.affine @ orientations.inv_ornt_aff(transform, self.grid.shape)
        return Volume(np.moveaxis(voxels, -1, 0), new_affine)


def _affine_of(orientation: str) -> Array:
    affine = np.diag([0.0, 0, 0, 1])
    for column, letter in enumerate(orientation):
        is_flipped, row = divmod("RASLPI".index(letter), 3)
        affine[row, column] = -1 if is_flipped else 1
    return affine


@lru_cache(maxsize=64)
def _orientation_transform(*axes: bytes) -> Array:
    """Returns the reorientation from one 3 × 3 matrix to another.

    It is cached, because computing it takes longer than reading a small scan.
    """
    from nibabel import affines, orientations

    source, target = (np.frombuffer(matrix).reshape(3, 3) for matrix in axes)
    # Near 45°, the nearest anatomical axes are ambiguous, but one grid's axes in the other are not.
    relative = np.linalg.solve(target / np.linalg.norm(target, axis=0), source)
    return orientations.io_orientation(affines.from_matvec(relative))


def size_text(shape: Sequence[int]) -> str:
    return " × ".join(f"{size:,}" for size in shape)


def check_voxels(path: Path, shape: Sequence[int]) -> None:
    if not 0 < math.prod(shape) <= MAX_VOXELS:
        problem = "is too large" if all(shape) else "is empty"
        raise UnusableFile(
            path,
            f"{problem}: it claims {size_text(shape)} voxels, and a scan may have 1 to "
            f"{MAX_VOXELS:,}. Crop it, or export it again.",
        )


def claim_voxels(shape: Sequence[int], stored_bytes: int = 4) -> None:
    """Claims the memory for reading: for each voxel its stored bytes, and a copy in float32."""
    claim_memory(math.prod(shape) * (stored_bytes + 4))


def check_pixels(path: Path, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnusableFile(
            path,
            f"is too large: it claims {size_text((width, height))} pixels, over {MAX_PIXELS:,}. "
            "Save a smaller copy, or tiles.",
        )
