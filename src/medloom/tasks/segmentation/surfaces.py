"""Surface Dice and the Hausdorff distance of two non-empty masks, as MONAI defines them."""

import math

import numpy as np

from medloom.core import ranks
from medloom.core.resources import cores_per_process
from medloom.data.voxel_sets import VoxelSet, ranges, weighted_sum
from medloom.io.volume import Array
from medloom.tasks.segmentation.marching_cubes import cell_areas, corner_bits

BLOCK_VOXELS = 5
POINTS_PER_THREAD = 10_000


def surface_dice(
    predicted: VoxelSet, truth: VoxelSet, spacing_mm: tuple[float, ...], tolerance_mm: float
) -> float:
    """Returns the fraction of both surfaces' area that lies within the tolerance of the other.

    This is the normalised surface Dice of Nikolov et al. (2021, arXiv:1809.04430).
    """
    # Spacings are stored in float32, so a neighbour at exactly the tolerance may read just past it.
    limit_mm = tolerance_mm * (1 + 1e-5)
    (ours, our_areas), (theirs, their_areas) = (_surface(m, spacing_mm) for m in (predicted, truth))
    first, second = (_Points(truth, positions, spacing_mm) for positions in (ours, theirs))
    is_near = np.concatenate([first.are_near(second, limit_mm), second.are_near(first, limit_mm)])
    return float(np.average(is_near, weights=np.concatenate([our_areas, their_areas])))


def hausdorff_95(predicted: VoxelSet, truth: VoxelSet, spacing_mm: tuple[float, ...]) -> float:
    """Returns the larger of the two directed 95th percentiles between boundary voxels."""
    first, second = (_Points(m, m.boundary().positions(), spacing_mm) for m in (predicted, truth))
    distance_mm = max(first.percentile_to(second, 95), second.percentile_to(first, 95))
    return float(np.float32(distance_mm))


def _surface(mask: VoxelSet, spacing_mm: tuple[float, ...]) -> tuple[Array, Array]:
    """Returns the position and the area of each cell of marching cubes that the surface crosses."""
    areas, bits = cell_areas(spacing_mm), corner_bits(len(spacing_mm))
    corners = [mask.shifted(np.negative(corner)) for corner in np.ndindex(bits.shape)]
    positions, codes = weighted_sum(corners, bits.ravel().tolist())
    steps = np.flatnonzero((codes > 0) & (codes < bits.sum()))
    lengths = positions[steps + 1] - positions[steps]
    return ranges(positions[steps], lengths), areas[codes[steps]].repeat(lengths)


class _Points:
    """Points on a surface. Those that another surface shares are at 0 from it without a search."""

    def __init__(self, mask: VoxelSet, positions: Array, spacing_mm: tuple[float, ...]) -> None:
        from scipy.spatial import KDTree

        self.positions, self.voxels = positions, mask.coordinates(positions)
        self.mm = self.voxels * np.array(spacing_mm, float)
        self.tree = KDTree(self.mm, leafsize=32, balanced_tree=False)

    def are_near(self, other: "_Points", limit_mm: float) -> Array:
        is_near = self._are_among(other)
        is_near[~is_near] = other._nearest(self.mm[~is_near], limit_mm)[0] <= limit_mm
        return is_near

    def percentile_to(self, other: "_Points", percentile: float) -> float:
        """Returns the exact percentile of the distances, though most are only bounded from above.

        A search far from a surface is slow, and only the largest distances decide the result.
        """
        distances, is_exact = self._upper_bounds(other), self._are_among(other)
        distances[is_exact] = 0
        deciding = min(len(distances), math.ceil(len(distances) * (1 - percentile / 100)) + 2)

        def search(is_chosen: Array) -> None:
            points = np.flatnonzero(is_chosen & ~is_exact)
            distances[points], is_exact[points] = other._nearest(self.mm[points])[0], True

        search(distances >= np.partition(distances, -deciding)[-deciding])
        search(distances > np.partition(distances[is_exact], -deciding)[-deciding])
        return float(np.percentile(distances, percentile))

    def _upper_bounds(self, other: "_Points") -> Array:
        """Returns each point's distance to what is nearest to the first point of its block."""
        blocks = (self.voxels // BLOCK_VOXELS).T
        numbers = np.ravel_multi_index(tuple(blocks), [row.max() + 1 for row in blocks])
        _, firsts, block_of = np.unique(numbers, return_index=True, return_inverse=True)
        offsets = self.mm - other.mm[other._nearest(self.mm[firsts])[1][block_of]]
        return np.sqrt(np.einsum("na,na->n", offsets, offsets))

    def _are_among(self, other: "_Points") -> Array:
        following = other.positions.take(other.positions.searchsorted(self.positions), mode="clip")
        return following == self.positions

    def _nearest(self, points_mm: Array, limit_mm: float = math.inf) -> tuple[Array, Array]:
        workers = min(
            cores_per_process(ranks.layout().devices), 1 + len(points_mm) // POINTS_PER_THREAD
        )
        return self.tree.query(points_mm, distance_upper_bound=limit_mm, workers=workers)
