"""Sliding-window inference for any number of prompts, one probability map at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from medloom.core.memory import claim_memory
from medloom.core.settings import Shape
from medloom.data.cache import cache_folder
from medloom.data.grids import bounding_box, interpolated, positions
from medloom.inference.settings import SlidingWindowSettings
from medloom.inference.sliding_window import window_weights
from medloom.io.spill import ProbabilityAccumulator
from medloom.io.volume import Array, Grid
from medloom.tasks.prompted_segmentation.model import PromptedSegmenter

THRESHOLD = 0.5
MIN_PROBABILITY = 1e-5
"""A window whose probabilities are all below this is skipped, which saves disk writes."""
LOGITS_PER_CHUNK = 2**22
PLANES_PER_SLAB = 4

Region = tuple[tuple[slice, ...], Array]
"""A box of a volume, and its values."""


@dataclass(frozen=True)
class PromptedPredictor:
    network: PromptedSegmenter
    size: Shape
    settings: SlidingWindowSettings
    check_peaks: Callable[[Array], None] = lambda _: None
    """It is called with each prompt's highest probability in a window, which is NaN if any is."""

    def probabilities(self, image: Array, queries: Tensor) -> Iterator[Array]:
        """Yields an (X, Y, Z) map for each of N prompts, with one forward pass for each window.

        `image` is (C, X, Y, Z) and `queries` (C, N, D). Each channel is predicted separately,
        and the results are averaged.
        """
        sums = ProbabilityAccumulator(queries.shape[1], image.shape[1:], cache_folder())
        for channel, channel_queries in zip(image, queries, strict=True):
            self._add_windows(sums, channel, channel_queries, channel_weight=1 / len(image))
        return map(sums.read, range(queries.shape[1]))

    @torch.no_grad()
    def _add_windows(
        self, sums: ProbabilityAccumulator, volume: Array, queries: Tensor, channel_weight: float
    ) -> None:
        xs, ys, zs = (
            window_weights(side, window, self.settings.overlap, torch.zeros(()), fixed_stride=True)
            for side, window in zip(volume.shape, self.size, strict=True)
        )
        corners, batch = list(product(xs, ys, zs)), self.settings.batch
        for first in range(0, len(corners), batch):
            starts = corners[first : first + batch]
            boxes = [tuple(map(slice, start, np.add(start, self.size))) for start in starts]
            windows = torch.stack([self._padded(volume[box]) for box in boxes]).to(queries)
            [outputs] = self.network.vectors_and_features(
                windows[:, None], queries.expand(len(starts), -1, -1)
            )
            for (x, y, z), box, vectors, features in zip(starts, boxes, *outputs, strict=True):
                weight = (channel_weight * xs[x][:, None, None] * ys[y][:, None] * zs[z]).to(
                    queries
                )
                for prompt, weighted in self._weighted(vectors, features, weight):
                    sums.add(prompt, box, weighted)
            del outputs, features  # or they would stay through the next window

    def _padded(self, window: Array) -> Tensor:
        x, y, z = np.subtract(self.size, window.shape).tolist()
        return F.pad(torch.tensor(window), (0, z, 0, y, 0, x))

    def _weighted(
        self, vectors: Tensor, features: Tensor, weight: Tensor
    ) -> Iterator[tuple[int, Array]]:
        per_chunk = max(1, LOGITS_PER_CHUNK // math.prod(self.size))
        for first in range(0, len(vectors), per_chunk):
            logits = vectors[first : first + per_chunk] @ features.flatten(1)
            logits = logits.unflatten(1, self.size)[:, *map(slice, weight.shape)]
            probabilities = logits.to(weight.dtype).sigmoid_()
            peaks = probabilities.amax((1, 2, 3)).float().cpu().numpy()
            self.check_peaks(peaks)
            rows = np.flatnonzero(peaks >= MIN_PROBABILITY).tolist()
            weighted = probabilities.mul_(weight).float().cpu().numpy()
            yield from ((first + row, weighted[row]) for row in rows)


def resample_regions(
    volume: Array, source: Grid, target: Grid, above: float = THRESHOLD
) -> Iterator[Region]:
    """Resamples a probability map trilinearly, but only in boxes where it may exceed `above`.

    An interpolated value never exceeds its neighbours, so most of a scan can be skipped.
    """
    coordinates = positions(target, source)
    axes = [*zip(coordinates, volume.shape, strict=True)]
    covered = [(xs >= -0.501) & (xs <= side - 0.499) for xs, side in axes]
    coordinates = [xs.clip(0, side - 1) for xs, side in axes]
    for first in range(0, len(volume), PLANES_PER_SLAB):
        slab = volume[first : first + PLANES_PER_SLAB + 1]
        if not (high := slab > above).any():
            continue
        within = [coordinates[0] - first, *coordinates[1:]]
        usable = [covered[0] & (within[0] >= 0) & (within[0] < PLANES_PER_SLAB), *covered[1:]]
        spans = [
            np.flatnonzero(inside & (xs > side.start - 1) & (xs < side.stop))
            for xs, inside, side in zip(within, usable, bounding_box(high), strict=True)
        ]
        if all(span.size for span in spans):
            values = interpolated(slab[None], [*map(np.take, within, spans)])[0]
            yield tuple(slice(span[0], span[-1] + 1) for span in spans), values


def paste_regions(regions: Iterable[Region], shape: tuple[int, ...]) -> Array:
    """Pastes the regions into a volume of zeros."""
    volume = np.zeros(shape, np.float32)
    for box, values in regions:
        volume[box] = values
    return volume


def average_regions(masks: Sequence[Iterable[Region]], shape: tuple[int, ...]) -> Iterator[Region]:
    total = np.zeros(shape, np.float32)
    for box, values in chain(*masks):
        total[box] += values / len(masks)
    yield (), total


class LabelMap:
    """Where masks overlap, the more probable one wins."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        claim_memory(6 * math.prod(shape))
        self.classes = np.zeros(shape, np.int16)
        self._best = np.full(shape, THRESHOLD, np.float32)

    def add(self, value: int, region: Region) -> None:
        box, values = region
        np.copyto(self.classes[box], value, where=values > self._best[box])
        np.maximum(self._best[box], values, out=self._best[box])

    def confidence(self) -> float:
        """Returns the mean of each label's mean probability. Finding nothing counts as doubtful."""
        is_labelled = self.classes > 0
        classes = self.classes[is_labelled]
        voxels, sums = np.bincount(classes), np.bincount(classes, self._best[is_labelled])
        return float(np.mean(sums[voxels > 0] / voxels[voxels > 0])) if len(classes) else THRESHOLD
