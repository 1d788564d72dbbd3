"""A network applied to a volume of any size, holding one layer of windows at a time."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise, product

import torch
import torch.nn.functional as F
from torch import Tensor

from medloom.core.settings import Shape
from medloom.tasks.settings import SlidingWindowSettings


def sliding_window(
    compute: Callable[[Tensor], Tensor],
    volume: Tensor,
    size: Shape,
    settings: SlidingWindowSettings,
) -> Iterator[Tensor]:
    """The Gaussian-weighted mean of `compute` over the windows of a (C, X, Y, Z) volume.

    `compute` maps (B, C, *size) to (B, F, *size). The result comes as X planes of (Y, Z, F).
    """
    shape = volume.shape[1:]
    short = [max(window - side, 0) for window, side in zip(size, shape, strict=True)]
    if any(short):
        volume = F.pad(volume, [pad for gap in short[::-1] for pad in (gap // 2, gap - gap // 2)])
    kept = [range(gap // 2, gap // 2 + side) for gap, side in zip(short, shape, strict=True)]
    xs, ys, zs = (
        _weights(side, window, settings.overlap, volume)
        for side, window in zip(volume.shape[1:], size, strict=True)
    )
    corners = list(product(ys, zs))
    layer: Tensor | None = None  # (size[0], Y, Z, F)
    for x, next_x in pairwise([*xs, volume.shape[1]]):
        for first in range(0, len(corners), settings.batch):
            batch = corners[first : first + settings.batch]
            windows = [
                volume[:, x : x + size[0], y : y + size[1], z : z + size[2]] for y, z in batch
            ]
            for (y, z), output in zip(batch, compute(torch.stack(windows)), strict=True):
                if layer is None:
                    layer = volume.new_zeros(size[0], *volume.shape[2:], len(output))
                weight = xs[x][:, None, None] * ys[y][:, None] * zs[z]
                target = layer[:, y : y + size[1], z : z + size[2]]
                target.addcmul_(output.movedim(0, -1), weight[..., None])
        assert layer is not None
        finished = next_x - x
        for plane in range(finished):
            if x + plane in kept[0]:
                yield layer[
                    plane, kept[1].start : kept[1].stop, kept[2].start : kept[2].stop
                ].clone()
        for plane in range(size[0]):
            layer[plane] = layer[plane + finished] if plane + finished < size[0] else 0


def _weights(side: int, window: int, overlap: float, like: Tensor) -> dict[int, Tensor]:
    """Along one axis: the weights of each window, by its start, which sum to 1 at every voxel.

    A Gaussian is a product over the axes, so no volume of summed weights is needed.
    """
    gaps = math.ceil((side - window) / max(window * (1 - overlap), 1))
    starts = [round(index * (side - window) / max(gaps, 1)) for index in range(gaps + 1)]
    gaussian = torch.signal.windows.gaussian(window, std=window / 8, dtype=like.dtype)
    total = gaussian.new_zeros(side)
    for start in starts:
        total[start : start + window] += gaussian
    return {start: (gaussian / total[start : start + window]).to(like.device) for start in starts}
