"""Run-length encoded masks, whose cost follows a structure's surface and not the scan's size.

Bounding boxes would not do: a rib's box spans much of the scan, and so does that of any structure
with one stray false positive.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np

from medloom.data.chunks import in_c_order
from medloom.io.volume import Array


@dataclass(frozen=True)
class VoxelSet:
    """A binary mask, as runs of consecutive voxels along the first axis.

    A position is a flat index, in Fortran order, into the volume with a margin of one voxel. So a
    shift by one voxel is an addition, which never wraps around to another row.
    """

    shape: tuple[int, ...]
    starts: Array
    """The position of each run's first voxel, in ascending order. No two runs touch."""
    stops: Array

    @classmethod
    def of(cls, mask: Array) -> Self:
        return cls(mask.shape, *_runs(mask)[:2])

    @classmethod
    def of_box(cls, shape: tuple[int, ...], box: Sequence[slice], mask: Array) -> Self:
        """`mask` fills `box` in a volume of `shape`. An empty `box` stands for the whole volume."""
        part = cls.of(mask)
        corner = [side.start for side in box] or 0
        starts = (part.coordinates(part.starts) + corner + 1) @ _strides(shape)
        return cls(shape, starts, starts + part.lengths)

    @classmethod
    def union(cls, shape: tuple[int, ...], parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        positions, sums = weighted_sum(parts, [1] * len(parts))
        return cls.where(shape, positions, sums > 0)

    @classmethod
    def where(cls, shape: tuple[int, ...], positions: Array, inside: Array) -> Self:
        """Returns the steps of a `weighted_sum` that `inside` selects."""
        edges = positions[np.diff(inside, prepend=False)]
        return cls(shape, edges[::2].copy(), edges[1::2].copy())

    def __len__(self) -> int:
        return int(self.lengths.sum())

    def __sub__(self, other: Self) -> Self:
        if not other:
            return self
        positions, sums = weighted_sum([self, other], [1, 2])
        return self.where(self.shape, positions, sums == 1)

    @property
    def lengths(self) -> Array:
        return self.stops - self.starts

    def without_last_axis(self) -> Self:
        """Converts a single slice to two dimensions."""
        plane = _strides(self.shape)[-1]
        return type(self)(self.shape[:-1], self.starts - plane, self.stops - plane)

    def shifted(self, offset: Sequence[int] | Array) -> Self:
        """Moves the voxels by up to one along each axis."""
        step = _strides(self.shape) @ offset
        return replace(self, starts=self.starts + step, stops=self.stops + step)

    def positions(self) -> Array:
        return ranges(self.starts, self.lengths)

    def coordinates(self, positions: Array) -> Array:
        """Returns the (N, axes) voxel indices of positions."""
        padded = tuple(side + 2 for side in self.shape)
        return np.stack(np.unravel_index(positions, padded, order="F"), axis=1) - 1

    def paint(self, volume: Array, value: int) -> None:
        """Sets these voxels of a Fortran-contiguous volume."""
        starts = np.ravel_multi_index(tuple(self.coordinates(self.starts).T), self.shape, order="F")
        volume.T.put(ranges(starts, self.lengths), value)

    def boundary(self) -> Self:
        """Returns the voxels that share a face with the background."""
        axes = np.eye(len(self.shape), dtype=int)
        neighbours = [self.shifted(offset) for offset in (*axes[1:], *-axes[1:])]
        is_long = self.lengths > 2
        trimmed = replace(self, starts=self.starts[is_long] + 1, stops=self.stops[is_long] - 1)
        parts = [trimmed, *neighbours]
        positions, sums = weighted_sum(parts, [1] * len(parts))
        return self - self.where(self.shape, positions, sums == len(parts))

    def overlaps(self, other: Self) -> tuple[Array, Array, Array]:
        """Returns each pair of overlapping runs: its index here, in `other`, and its voxels."""
        first = other.stops.searchsorted(self.starts, "right")
        counts = other.starts.searchsorted(self.stops) - first
        ours, theirs = np.arange(len(counts)).repeat(counts), ranges(first, counts)
        stops = np.minimum(self.stops[ours], other.stops[theirs])
        return ours, theirs, stops - np.maximum(self.starts[ours], other.starts[theirs])

    def components(self) -> Array:
        """Returns the number of each run's connected component. Voxels connect at corners too."""
        from scipy.sparse import coo_array, csgraph

        widened = replace(self, starts=self.starts - 1, stops=self.stops + 1)
        rows = [*product((-1, 0, 1), repeat=len(self.shape) - 1)]
        # The graph is undirected, so half of the neighbouring rows are enough.
        links = [widened.shifted((0, *row)).overlaps(self)[:2] for row in rows[: len(rows) // 2]]
        ours, theirs = np.concatenate(links, axis=1)
        graph = coo_array((np.ones(len(ours), bool), (ours, theirs)), (len(self.starts),) * 2)
        return csgraph.connected_components(graph, directed=False)[1]


class EncodedLabelMap:
    """Holds the voxels of every value of a label map, which it finds in one pass."""

    def __init__(self, label_map: Array) -> None:
        starts, stops, values = _runs(label_map)
        order = values.argsort(kind="stable")
        present, firsts = np.unique(values[order], return_index=True)
        self.shape = label_map.shape
        self._voxels = {
            value: VoxelSet(self.shape, starts[runs], stops[runs])
            for value, runs in zip(present.tolist(), np.split(order, firsts)[1:], strict=True)
        }

    def voxels_of(self, values: Iterable[int]) -> VoxelSet:
        parts = [self._voxels[value] for value in values if value in self._voxels]
        return VoxelSet.union(self.shape, parts)


def weighted_sum(sets: Sequence[VoxelSet], weights: Sequence[int]) -> tuple[Array, Array]:
    """Adds up masks as a step function: returns where each step starts, and its value.

    The last step has the value 0.
    """
    edges = [edge for voxels in sets for edge in (voxels.starts, voxels.stops)]
    positions = np.concatenate([np.empty(0, int), *edges])
    changes = np.outer(weights, [1, -1]).astype(np.int32).repeat([*map(len, edges)])
    order = positions.argsort(kind="stable")  # this merges the parts, which are sorted already
    positions, sums = positions[order], changes[order].cumsum(dtype=np.int32)
    is_last = np.diff(positions, append=-1) != 0
    return positions[is_last], sums[is_last]


def ranges(starts: Array, lengths: Array) -> Array:
    """Concatenates `range(start, start + length)` for each start and length."""
    return np.arange(lengths.sum()) + (starts - lengths.cumsum() + lengths).repeat(lengths)


def _strides(shape: tuple[int, ...]) -> Array:
    return np.cumprod([1, *(side + 2 for side in shape[:-1])])


def _runs(volume: Array) -> tuple[Array, Array, Array]:
    """Returns the start, the stop and the value of each run of equal values other than 0."""
    parts, offset = [], 0
    for slab in in_c_order(volume.T):
        flat = np.pad(slab, 1).ravel()
        edges = np.flatnonzero(flat[1:] != flat[:-1]) + 1
        values = flat[edges]
        runs = np.flatnonzero(values)
        parts.append((edges[runs] + offset, edges[runs + 1] + offset, values[runs]))
        offset += len(slab) * _strides(volume.shape)[-1]
    starts, stops, values = map(np.concatenate, zip(*parts, strict=True))
    return starts, stops, values
