"""A network applied to a volume of any size, holding one layer of windows at a time."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise, product

import torch
from torch import Tensor

from medloom.core.settings import Shape
from medloom.data.preprocessing.resample import pad_centred
from medloom.inference.settings import SlidingWindowSettings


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
    volume = pad_centred(volume, size)
    kept = [range(gap // 2, gap // 2 + side) for gap, side in zip(short, shape, strict=True)]
    xs, ys, zs = (
        window_weights(side, window, settings.overlap, volume)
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


def window_weights(
    side: int, window: int, overlap: float, like: Tensor, fixed_stride: bool = False
) -> dict[int, Tensor]:
    """Returns the Gaussian weights of each window along one axis, by the window's start.

    They sum to 1 at every voxel. A Gaussian is a product over the axes, so no volume of summed
    weights is needed. Windows are evenly spaced, as in nnU-Net. With `fixed_stride` they are placed
    as in SAT: only the last is moved back, and the Gaussian peaks on a voxel.
    """
    stride, last = max(window * (1 - overlap), 1), max(side - window, 0)
    gaps = math.ceil(last / stride)
    centre: float
    if fixed_stride:
        starts, centre = {min(int(n * stride), last) for n in range(gaps + 1)}, window // 2
    else:
        starts, centre = {round(n * last / max(gaps, 1)) for n in range(gaps + 1)}, (window - 1) / 2
    offsets = torch.arange(window, dtype=like.dtype)[:side] - centre
    gaussian = (-((offsets / (window / 8)) ** 2) / 2).exp()
    total = gaussian.new_zeros(side)
    for start in starts:
        total[start : start + window] += gaussian
    return {
        start: (gaussian / total[start : start + window]).to(like.device)
        for start in sorted(starts)
    }
