"""Surface Dice and the Hausdorff distance of two non-empty masks, as MONAI defines them."""

import math
from functools import lru_cache

import numpy as np

from medloom.io.volume import Array
from medloom.tasks.segmentation.voxel_sets import VoxelSet, ranges, weighted_sum


def surface_dice(
    predicted: VoxelSet, truth: VoxelSet, spacing_mm: tuple[float, ...], tolerance_mm: float
) -> float:
    """Returns the fraction of both surfaces' area that lies within the tolerance of the other.

    This is the normalised surface Dice of Nikolov et al. (2021, arXiv:1809.04430).
    """
    # Spacings are stored in float32, so a neighbour at exactly the tolerance may read just past it.
    limit_mm = tolerance_mm * (1 + 1e-5)
    positions, areas = zip(
        *(_surface(mask, spacing_mm) for mask in (predicted, truth)), strict=True
    )
    distances = _distances(truth, positions, spacing_mm, limit_mm)
    is_near = np.concatenate(distances) <= limit_mm
    return float(np.average(is_near, weights=np.concatenate(areas)))


def hausdorff_95(predicted: VoxelSet, truth: VoxelSet, spacing_mm: tuple[float, ...]) -> float:
    """Returns the larger of the two directed 95th percentiles between boundary voxels."""
    positions = tuple(mask.boundary().positions() for mask in (predicted, truth))
    distances = _distances(truth, positions, spacing_mm)
    return max(float(np.float32(np.percentile(directed, 95))) for directed in distances)


def _surface(mask: VoxelSet, spacing_mm: tuple[float, ...]) -> tuple[Array, Array]:
    """Returns the position and the area of each cell of marching cubes that the surface crosses."""
    areas, bits = _marching_cubes(spacing_mm)
    corners = [mask.shifted(np.negative(corner)) for corner in np.ndindex(bits.shape)]
    positions, codes = weighted_sum(corners, bits.ravel().tolist())
    steps = np.flatnonzero((codes > 0) & (codes < bits.sum()))
    lengths = positions[steps + 1] - positions[steps]
    return ranges(positions[steps], lengths), areas[codes[steps]].repeat(lengths)


@lru_cache(maxsize=16)
def _marching_cubes(spacing_mm: tuple[float, ...]) -> tuple[Array, Array]:
    """Returns the area for each code of a cell, and the bit that each corner sets in the code."""
    from monai.metrics.utils import get_code_to_measure_table

    areas, bits = get_code_to_measure_table(spacing_mm)
    return areas.double().numpy(), bits[0, 0].numpy()


def _distances(
    grid: VoxelSet,
    surfaces: tuple[Array, ...],
    spacing_mm: tuple[float, ...],
    limit_mm: float = math.inf,
) -> list[Array]:
    """Returns each point's distance to the other surface, or infinity beyond `limit_mm`."""
    from scipy.spatial import KDTree

    points = [grid.coordinates(positions) * np.array(spacing_mm, float) for positions in surfaces]
    directed = []
    for source, target in ((0, 1), (1, 0)):
        ours, theirs = surfaces[source], surfaces[target]
        is_apart = theirs.take(theirs.searchsorted(ours), mode="clip") != ours
        tree = KDTree(points[target], leafsize=32, balanced_tree=False)
        distances = np.zeros(len(ours))
        distances[is_apart] = tree.query(points[source][is_apart], distance_upper_bound=limit_mm)[0]
        directed.append(distances)
    return directed
