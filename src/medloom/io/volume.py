"""A volume is voxels plus an affine: geometry travels with the array."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from medloom.io.files import UnusableFile

Array = NDArray[Any]

RAS = "RAS"
MAX_VOXELS = 2**31
"""The largest scan, over all its channels: 8 GiB as float32."""


MAX_PIXELS = 178_956_970
"""The largest 2D image; Pillow's own limit."""

IMAGE_THICKNESS_MM = 999.0
"""As a volume, a 2D image is one slice this thick, so that nothing turns or pools across it."""

LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
"""Between the world of DICOM and ITK and that of NIfTI, either way."""


def is_single_slice(spacing_mm: tuple[float, float, float]) -> bool:
    return spacing_mm[2] == IMAGE_THICKNESS_MM


def is_orientation(code: str) -> bool:
    return len(code) == 3 and all({*pair} & {*code} for pair in ("RL", "AP", "SI"))


@dataclass(frozen=True)
class Grid:
    """Where the voxels of an array lie in the patient."""

    shape: tuple[int, int, int]
    affine: Array
    """4 × 4, from a voxel's index to millimetres towards the patient's right, front and top."""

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

    def distance_mm(self, other: "Grid") -> float:
        """How far apart the same voxel lies in two grids of one shape, at the worst corner."""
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
        """The same voxels, permuted and flipped so that the axes run right, front and up.

        Another `orientation` has a letter for where each axis points.
        """
        affine = np.diag([0.0, 0, 0, 1])
        for column, letter in enumerate(orientation):
            away, row = divmod("RASLPI".index(letter), 3)
            affine[row, column] = -1 if away else 1
        return self.reoriented_like(affine)

    def reoriented_like(self, affine: Array) -> "Volume":
        """The same voxels, permuted and flipped into the axis order of another affine."""
        from nibabel import orientations

        turn = _turn(*(np.float64(own[:3, :3]).tobytes() for own in (self.affine, affine)))
        voxels = orientations.apply_orientation(np.moveaxis(self.voxels, 0, -1), turn)
        moved = self.affine @ orientations.inv_ornt_aff(turn, self.grid.shape)
        return Volume(np.moveaxis(voxels, -1, 0), moved)


@lru_cache(maxsize=64)
def _turn(*axes: bytes) -> Array:
    """From one 3 × 3 matrix to another. Finding it takes longer than reading a small scan."""
    from nibabel import affines, orientations

    both = (affines.from_matvec(np.frombuffer(own).reshape(3, 3)) for own in axes)
    return orientations.ornt_transform(*map(orientations.io_orientation, both))


def size_text(sides: Sequence[int]) -> str:
    return " × ".join(f"{side:,}" for side in sides)


def check_voxels(path: Path, sides: Sequence[int]) -> None:
    if not 0 < math.prod(sides) <= MAX_VOXELS:
        fault = "is too large" if all(sides) else "is empty"
        raise UnusableFile(
            path,
            f"{fault}: it claims {size_text(sides)} voxels, and a scan may have 1 to "
            f"{MAX_VOXELS:,}. Crop it, or export it again.",
        )


def check_pixels(path: Path, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnusableFile(
            path,
            f"is too large: it claims {size_text((width, height))} pixels, over {MAX_PIXELS:,}. "
            "Save a smaller copy, or tiles.",
        )
