"""Sliding-window inference for any number of prompts, one probability map at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from medloom.core.memory import claim_memory
from medloom.core.settings import Shape
from medloom.core.tensors import to_device_of
from medloom.data.cache import cache_folder
from medloom.data.grids import bounding_box, interpolated, neighbours, positions
from medloom.inference.batches import ShrinkingBatches
from medloom.inference.settings import SlidingWindowSettings
from medloom.inference.sliding_window import interpolate, window_weights
from medloom.io.spill import ProbabilityAccumulator
from medloom.io.volume import Array, Grid
from medloom.tasks.prompted_segmentation.model import PromptedSegmenter, fused_logits

THRESHOLD = 0.5
MIN_PROBABILITY = 1e-5
"""A window whose probabilities are all below this is skipped, which saves disk writes."""
LOGITS_PER_CHUNK, LOGITS_PER_DEVICE_CHUNK = 2**22, 2**28
PLANES_PER_SLAB, PLANES_PER_DEVICE_SLAB = 4, 128

Box = tuple[slice, ...]
Probabilities = Array | Tensor
"""A volume on the host, or on a GPU."""
Chunk = tuple[slice, Box, Tensor, Tensor]
"""Some prompts, a window, their probabilities there, and the window's weights."""
Region = tuple[Box, Array]
"""A box of a volume, and its values."""


@dataclass(frozen=True)
class PromptedPredictor:
    network: PromptedSegmenter
    size: Shape
    settings: SlidingWindowSettings
    check_peaks: Callable[[Array], None] = lambda _: None
    """It is called with each prompt's highest probability, which is NaN if any is."""

    def probabilities(self, image: Array, queries: Tensor) -> Iterator[Probabilities]:
        """Yields an (X, Y, Z) map for each of N prompts, with one forward pass for each window.

        `image` is (C, X, Y, Z) and `queries` (C, N, D). Each channel is predicted separately,
        and the results are averaged. On a CUDA GPU the maps stay there, if they fit.
        """
        if queries.is_cuda:
            try:
                return iter(self._summed_on_device(image, queries))
            except torch.OutOfMemoryError:
                pass  # leaving this block frees the sums
        sums = ProbabilityAccumulator(queries.shape[1], image.shape[1:], cache_folder())
        for prompts, box, probabilities, weight in self._chunks(image, queries, LOGITS_PER_CHUNK):
            self.check_peaks(peaks := probabilities.amax((1, 2, 3)).float().cpu().numpy())
            weighted = probabilities.mul_(weight).float().cpu().numpy()
            for row in np.flatnonzero(peaks >= MIN_PROBABILITY).tolist():
                sums.add(prompts.start + row, box, weighted[row])
        return map(sums.read, range(queries.shape[1]))

    def _summed_on_device(self, image: Array, queries: Tensor) -> Tensor:
        sums = queries.new_zeros(queries.shape[1], *image.shape[1:])
        chunks = self._chunks(image, queries, LOGITS_PER_DEVICE_CHUNK)
        for prompts, box, probabilities, weight in chunks:
            sums[prompts, *box].addcmul_(probabilities, weight)
        self.check_peaks(sums.amax((1, 2, 3)).cpu().numpy())
        return sums

    def _chunks(self, image: Array, queries: Tensor, max_logits: int) -> Iterator[Chunk]:
        per_chunk = max(1, max_logits // math.prod(self.size))
        xs, ys, zs = (
            window_weights(side, window, self.settings.overlap, queries, fixed_stride=True)
            for side, window in zip(image.shape[1:], self.size, strict=True)
        )
        batches, corners = ShrinkingBatches(self.settings.batch), [*product(xs, ys, zs)]
        for channel, channel_queries in zip(image, queries, strict=True):
            forward = partial(self._forward, channel, channel_queries)
            for starts, levels in batches.map(forward, corners):
                for index, (x, y, z) in enumerate(starts):
                    weight = 1 / len(image) * xs[x][:, None, None] * ys[y][:, None] * zs[z]
                    for first in range(0, len(channel_queries), per_chunk):
                        prompts = slice(first, first + per_chunk)
                        [logits] = fused_logits(
                            [(v[None, index, prompts], f[None, index]) for v, f in levels]
                        )
                        logits = logits[:, *map(slice, weight.shape)].to(weight.dtype)
                        yield prompts, self._box((x, y, z)), logits.sigmoid_(), weight
                del levels  # frees them before the next window

    @torch.no_grad()
    def _forward(
        self, volume: Array, queries: Tensor, starts: Sequence[Shape]
    ) -> list[tuple[Tensor, Tensor]]:
        windows = torch.stack([self._padded(volume[self._box(start)]) for start in starts])
        return self.network.vectors_and_features(
            to_device_of(windows, queries)[:, None],
            queries.expand(len(starts), -1, -1),
            self.network.fused_levels,
        )

    def _box(self, start: Shape) -> Box:
        return tuple(map(slice, start, np.add(start, self.size).tolist()))

    def _padded(self, window: Array) -> Tensor:
        x, y, z = np.subtract(self.size, window.shape).tolist()
        return F.pad(torch.tensor(window), (0, z, 0, y, 0, x))


def on_host(values: Probabilities) -> Array:
    return values.float().cpu().numpy() if isinstance(values, Tensor) else values


def resample_regions(
    volume: Probabilities, source: Grid, target: Grid, above: float = THRESHOLD
) -> Iterator[Region]:
    """Resamples a probability map trilinearly, but only in boxes where it may exceed `above`.

    An interpolated value never exceeds its neighbours, so most of a scan can be skipped.
    """
    coordinates = positions(target, source)
    axes = [*zip(coordinates, volume.shape, strict=True)]
    covered = [(xs >= -0.501) & (xs <= side - 0.499) for xs, side in axes]
    coordinates = [xs.clip(0, side - 1) for xs, side in axes]
    planes = PLANES_PER_DEVICE_SLAB if isinstance(volume, Tensor) else PLANES_PER_SLAB
    for first in range(0, len(volume), planes):
        slab = volume[first : first + planes + 1]
        if not (high := slab > above).any():
            continue
        within = [coordinates[0] - first, *coordinates[1:]]
        usable = [covered[0] & (within[0] >= 0) & (within[0] < planes), *covered[1:]]
        spans = [
            np.flatnonzero(inside & (xs > side.start - 1) & (xs < side.stop))
            for xs, inside, side in zip(within, usable, _bounding_box(high), strict=True)
        ]
        if all(span.size for span in spans):
            values = _interpolated(slab, [*map(np.take, within, spans)])
            yield tuple(slice(span[0], span[-1] + 1) for span in spans), values


def _bounding_box(mask: Probabilities) -> list[slice]:
    if not isinstance(mask, Tensor):
        return bounding_box(mask)
    occupied = (mask.any(others).cpu().nonzero() for others in ((1, 2), (0, 2), (0, 1)))
    return [slice(int(indices[0]), int(indices[-1]) + 1) for indices in occupied]


def _interpolated(volume: Probabilities, coordinates: Sequence[Array]) -> Array:
    if not isinstance(volume, Tensor):
        return interpolated(volume[None], coordinates)[0]
    for axis, along_axis in enumerate(coordinates):
        volume = interpolate(volume, axis, *neighbours(along_axis, volume.shape[axis]))
    return on_host(volume)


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
        """Returns the mean of each label's mean probability, or 0.5 for an empty mask."""
        is_labelled = self.classes > 0
        classes = self.classes[is_labelled]
        voxels, sums = np.bincount(classes), np.bincount(classes, self._best[is_labelled])
        return float(np.mean(sums[voxels > 0] / voxels[voxels > 0])) if len(classes) else THRESHOLD
