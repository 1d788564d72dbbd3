"""The area of a mask's surface within a cell of 2 × 2 × 2 voxels, or its length within 2 × 2.

A cell's code has a bit for each corner that lies in the mask. For each code, `marching_cubes.json`
lists the triangles of Nikolov et al. (2021, arXiv:1809.04430), by the areas of their projections
along the three axes, in eighths of a voxel's face.
"""

import json
import math
from functools import cache, lru_cache
from importlib.resources import files

import numpy as np

from medloom.io.volume import Array


def corner_bits(dimensions: int) -> Array:
    return (1 << np.arange(2**dimensions)[::-1]).reshape((2,) * dimensions)


@lru_cache(maxsize=16)
def cell_areas(spacing_mm: tuple[float, ...]) -> Array:
    """Returns the area for each code."""
    if len(spacing_mm) == 2:
        return np.array([_contour_length(code, *spacing_mm) for code in range(16)])
    eighths = math.prod(spacing_mm) / np.array(spacing_mm) / 8
    return np.array([sum(math.hypot(*eighths * sides) for sides in cell) for cell in _cells()])


@cache
def _cells() -> list[list[list[int]]]:
    return json.loads(files(__package__).joinpath("marching_cubes.json").read_bytes())


def _contour_length(code: int, height: float, width: float) -> float:
    corners = (code & corner_bits(2)) > 0
    if code in (0, 15):
        return 0
    if (corners[0] == corners[1]).all():
        return height
    if (corners[:, 0] == corners[:, 1]).all():
        return width
    return math.hypot(height, width) / 2 * (2 if corners.sum() == 2 else 1)
