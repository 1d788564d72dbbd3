"""The connected components of a mask, and which of them lie apart from the largest."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from medloom.data.masks import Overlaps, labels_at, values_in, values_of
from medloom.data.voxel_sets import EncodedLabelMap, VoxelSet
from medloom.io.volume import Array

MAX_GAP = 2
"""A structure that is broken by at most this many voxels, such as a skipped slice, is one piece."""
MAX_SPECK = 3
"""A component of a ground-truth mask with at most this many voxels is annotation noise."""


class PartsSummary(NamedTuple):
    """Sizes in voxels. Specks do not count."""

    largest: int
    second: int
    """The second largest component, or 0."""
    apart: int
    """The largest component that lies apart from the largest, or 0."""
    total: int
    major_parts: int


@dataclass(frozen=True)
class Parts:
    """The connected components of a mask. Only one that is not empty has a largest part."""

    voxels: VoxelSet
    part_of_run: Array
    sizes: Array

    @classmethod
    def of(cls, voxels: VoxelSet) -> Self:
        part_of_run = voxels.components()
        return cls(voxels, part_of_run, np.bincount(part_of_run, voxels.lengths).astype(int))

    @property
    def major_parts(self) -> int:
        """How many have a tenth of the largest's size, which changes little with the spacing."""
        return int((10 * self.sizes >= self.sizes.max(initial=0)).sum())

    def apart(self, gap: ArrayLike = MAX_GAP) -> Array:
        """Marks the parts whose bounding boxes do not join up with that of the largest part.

        `gap` is the number of voxels that may lie between two boxes, along each axis.
        """
        voxels, shape = self.voxels, (len(self.sizes), len(self.voxels.shape))
        low, high = np.full(shape, max(voxels.shape)), np.zeros(shape, int)
        np.minimum.at(low, self.part_of_run, voxels.coordinates(voxels.starts))
        np.maximum.at(high, self.part_of_run, voxels.coordinates(voxels.stops - 1) + 1)
        joined = np.arange(len(self.sizes)) == self.sizes.argmax()
        while True:
            distances = np.maximum(low - high[joined].max(0), low[joined].min(0) - high)
            if (near := (distances <= np.asarray(gap)).all(1)).sum() == joined.sum():
                return ~joined
            joined = near

    def select(self, parts: Array) -> VoxelSet:
        """Returns the voxels of the parts that a boolean array marks."""
        voxels, runs = self.voxels, parts[self.part_of_run]
        return replace(voxels, starts=voxels.starts[runs], stops=voxels.stops[runs])

    def summary(self) -> PartsSummary:
        counted = (self.sizes > MAX_SPECK) | (self.sizes == self.sizes.max())
        largest, second, *_ = *sorted(self.sizes[counted], reverse=True), 0
        apart = self.sizes[counted & self.apart()].max(initial=0)
        return PartsSummary(*map(int, (largest, second, apart, len(self.voxels), self.major_parts)))


def parts_by_label(mask: Array, overlaps: Overlaps) -> dict[int, Parts]:
    encoded, labels = EncodedLabelMap(mask), labels_at(values_in(mask), overlaps)
    return {label: Parts.of(encoded.voxels_of(values_of([label], overlaps))) for label in labels}
