"""From a prepared scan to its classes on any parallel grid, a plane at a time."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from medloom.core.settings import Shape
from medloom.data.grids import neighbours, positions
from medloom.inference.settings import SlidingWindowSettings
from medloom.inference.sliding_window import sliding_window
from medloom.io.volume import Array, Grid, Volume
from medloom.networks.heads import Segmenter

Box = tuple[int, slice, slice]
"""A part of one plane of a volume."""
Planes = Iterator[tuple[Box, Tensor]]
"""In order, each with its (y, z, F) values."""
OnProbabilities = Callable[[Box, Array], None]


def logit_planes(
    network: Segmenter, image: Volume, grid: Grid, patch_size: Shape, window: SlidingWindowSettings
) -> Planes:
    """Yields the logits of a preprocessed image, resampled to `grid`."""
    head = network.heads[0]
    assert isinstance(head, torch.nn.Linear)
    # An array from the cache is read-only, which torch does not support.
    volume = torch.from_numpy(np.require(image.voxels, requirements="W")).to(head.weight)
    # Blending and resampling commute with the head, so they take whichever side is narrower.
    head_last = head.out_features > head.in_features
    compute = (lambda x: network.decode(x)[0]) if head_last else network
    planes = sliding_window(compute, volume, patch_size, window)
    for box, plane in _resample(planes, image.grid, grid):
        # In half precision, near-ties would go to the lower class.
        with torch.autocast(plane.device.type, enabled=False):
            logits = F.linear(plane, head.weight, head.bias) if head_last else plane
        yield box, logits


@torch.no_grad()
def most_probable(
    logits: Sequence[Planes], grid: Grid, on_probabilities: OnProbabilities | None = None
) -> Array:
    """Each voxel's class, by the models' mean probability. What was trimmed off is background.

    `on_probabilities` is handed each plane's (y, z, classes) as it passes.
    """
    classes, is_alone = np.zeros(grid.shape, np.int16), len(logits) == 1
    for box, values in logits[0] if is_alone else _mean_probabilities(logits, grid):
        classes[box] = values.max(-1).indices.cpu().numpy()
        if on_probabilities:
            on_probabilities(box, (values.softmax(-1) if is_alone else values).cpu().numpy())
    return classes


def _mean_probabilities(logits: Sequence[Planes], grid: Grid) -> Planes:
    def number(plane: tuple[Box, Tensor]) -> int:
        return plane[0][0]

    for x, group in groupby(heapq.merge(*logits, key=number), number):
        planes = [*group]
        total = planes[0][1].new_zeros(*grid.shape[1:], planes[0][1].shape[-1])
        total[..., 0] = len(logits)
        for (_, y, z), own in planes:
            total[y, z, 0] -= 1
            total[y, z] += own.softmax(-1)
        yield (x, slice(None), slice(None)), total.div_(len(logits))


def _resample(planes: Iterator[Tensor], source: Grid, target: Grid) -> Planes:
    """Trilinear resampling of a stream of (Y, Z, F) planes, where the source covers the target."""
    spans, taps = [], []
    for places, side in zip(positions(target, source), source.shape, strict=True):
        covered = np.flatnonzero((places >= -0.501) & (places <= side - 0.499))
        if not covered.size:
            return
        spans.append(slice(covered[0], covered[-1] + 1))
        taps.append(neighbours(places[covered], side))
    held: dict[int, Tensor] = {}
    numbered = enumerate(planes)
    for x, (below, above, weight) in enumerate(zip(*taps[0], strict=True), start=spans[0].start):
        while above not in held:
            held = {number: plane for number, plane in held.items() if number >= below}
            held.update([next(numbered)])
        plane = torch.lerp(held[below], held[above], float(weight)) if weight else held[below]
        yield (x, spans[1], spans[2]), _interpolate(_interpolate(plane, 0, *taps[1]), 1, *taps[2])


def _interpolate(plane: Tensor, axis: int, below: Array, above: Array, weight: Array) -> Tensor:
    lower = plane.index_select(axis, torch.as_tensor(below, device=plane.device))
    if not weight.any():
        return lower
    upper = plane.index_select(axis, torch.as_tensor(above, device=plane.device))
    return lower.lerp_(upper, torch.as_tensor(weight).to(plane).view(-1, *[1] * (2 - axis)))
