"""From a prepared scan and any number of prompts to their masks, a prompt at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from medloom.core.settings import Shape
from medloom.data.cache import cache_folder
from medloom.data.grids import bounding_box, interpolated, positions
from medloom.inference.settings import SlidingWindowSettings
from medloom.inference.sliding_window import window_weights
from medloom.io.spill import ProbabilityAccumulator
from medloom.io.volume import Array, Grid
from medloom.tasks.prompted_segmentation.model import PromptedSegmenter

THRESHOLD = 0.5
NEGLIGIBLE = 1e-5
"""A window whose probabilities are all below this adds none, which spares the disk."""
LOGITS_AT_ONCE = 2**22
PLANES_AT_ONCE = 4

Part = tuple[tuple[slice, ...], Array]
"""A box of a volume, and its values."""


@dataclass(frozen=True)
class PromptedPredictor:
    network: PromptedSegmenter
    size: Shape
    settings: SlidingWindowSettings

    def probabilities(self, image: Array, queries: Tensor) -> Iterator[Array]:
        """(X, Y, Z) for each of N prompts. Every window goes through the network once.

        `image` is (C, X, Y, Z) and `queries` (C, N, D): channels are averaged, each as a scan.
        """
        sums = ProbabilityAccumulator(queries.shape[1], image.shape[1:], cache_folder())
        for channel, own in zip(image, queries, strict=True):
            self._add_windows(sums, channel, own, share=1 / len(image))
        return map(sums.read, range(queries.shape[1]))

    @torch.no_grad()
    def _add_windows(
        self, sums: ProbabilityAccumulator, volume: Array, queries: Tensor, share: float
    ) -> None:
        xs, ys, zs = (
            window_weights(side, window, self.settings.overlap, torch.zeros(()), fixed_stride=True)
            for side, window in zip(volume.shape, self.size, strict=True)
        )
        corners, batch = list(product(xs, ys, zs)), self.settings.batch
        for first in range(0, len(corners), batch):
            some = corners[first : first + batch]
            boxes = [tuple(map(slice, own, np.add(own, self.size))) for own in some]
            windows = torch.stack([self._padded(volume[box]) for box in boxes]).to(queries)
            [outputs] = self.network.vectors_and_features(
                windows[:, None], queries.expand(len(some), -1, -1)
            )
            for (x, y, z), box, vectors, features in zip(some, boxes, *outputs, strict=True):
                weight = (share * xs[x][:, None, None] * ys[y][:, None] * zs[z]).to(queries)
                for number, weighted in self._weighted(vectors, features, weight):
                    sums.add(number, box, weighted)
            del outputs, features  # or they would stay through the next window

    def _padded(self, window: Array) -> Tensor:
        x, y, z = np.subtract(self.size, window.shape).tolist()
        return F.pad(torch.tensor(window), (0, z, 0, y, 0, x))

    def _weighted(
        self, vectors: Tensor, features: Tensor, weight: Tensor
    ) -> Iterator[tuple[int, Array]]:
        at_once = max(1, LOGITS_AT_ONCE // math.prod(self.size))
        for first in range(0, len(vectors), at_once):
            logits = vectors[first : first + at_once] @ features.flatten(1)
            logits = logits.unflatten(1, self.size)[:, *map(slice, weight.shape)]
            found = logits.to(weight.dtype).sigmoid_()
            counts = (found.amax((1, 2, 3)) >= NEGLIGIBLE).nonzero()[:, 0].tolist()
            weighted = found.mul_(weight).float().cpu().numpy()
            yield from ((first + row, weighted[row]) for row in counts)


def on_grid(found: Array, source: Grid, target: Grid, above: float = THRESHOLD) -> Iterator[Part]:
    """Trilinear resampling, of only those parts in which a value may exceed `above`.

    An interpolated value never exceeds its neighbours, so most of a scan is passed over.
    """
    places = positions(target, source)
    covered = [
        (own >= -0.501) & (own <= n - 0.499) for own, n in zip(places, found.shape, strict=True)
    ]
    places = [own.clip(0, side - 1) for own, side in zip(places, found.shape, strict=True)]
    for first in range(0, len(found), PLANES_AT_ONCE):
        slab = found[first : first + PLANES_AT_ONCE + 1]
        if not (high := slab > above).any():
            continue
        within = [places[0] - first, *places[1:]]
        usable = [covered[0] & (within[0] >= 0) & (within[0] < PLANES_AT_ONCE), *covered[1:]]
        spans = [
            np.flatnonzero(inside & (own > side.start - 1) & (own < side.stop))
            for own, inside, side in zip(within, usable, bounding_box(high), strict=True)
        ]
        if all(span.size for span in spans):
            values = interpolated(slab[None], [*map(np.take, within, spans)])[0]
            yield tuple(slice(span[0], span[-1] + 1) for span in spans), values


def filled(parts: Iterable[Part], shape: tuple[int, ...]) -> Array:
    """The whole volume, with 0 between the parts."""
    volume = np.zeros(shape, np.float32)
    for box, values in parts:
        volume[box] = values
    return volume


def mean_of(masks: Sequence[Iterable[Part]], shape: tuple[int, ...]) -> Iterator[Part]:
    total = np.zeros(shape, np.float32)
    for box, values in chain(*masks):
        total[box] += values / len(masks)
    yield (), total


class LabelMap:
    """Where masks overlap, the more probable one wins."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.classes = np.zeros(shape, np.int16)
        self._best = np.full(shape, THRESHOLD, np.float32)

    def add(self, number: int, part: Part) -> None:
        box, values = part
        np.copyto(self.classes[box], number, where=values > self._best[box])
        np.maximum(self._best[box], values, out=self._best[box])
