"""Sliding-window inference, from a preprocessed scan to a label map on its original grid.

Results are streamed plane by plane, so only one slab of windows is held in memory at a time.
"""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise, product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from medloom.core.autocast import full_precision
from medloom.core.memory import claim_memory
from medloom.core.settings import Shape
from medloom.core.tensors import to_device, to_device_of
from medloom.data.grids import neighbours, positions
from medloom.data.preprocessing.resample import pad_centred
from medloom.inference.batches import ShrinkingBatches
from medloom.inference.finite import require_finite
from medloom.inference.model import LoadedModel
from medloom.inference.settings import SlidingWindowSettings
from medloom.io.volume import Array, Grid, Volume
from medloom.networks.heads import Segmenter

Box = tuple[int, slice, slice]
"""A rectangle within one plane of a volume."""
Planes = Iterator[tuple[Box, Tensor]]
"""A stream of boxes in plane order, each with its (y, z, F) values."""
OnProbabilities = Callable[[Box, Array], None]
OnLogits = Callable[[Box, Tensor, Array], None]


def sliding_window(
    compute: Callable[[Tensor], Tensor],
    volume: Tensor,
    size: Shape,
    settings: SlidingWindowSettings,
) -> Iterator[Tensor]:
    """Yields the Gaussian-weighted mean of `compute` over the windows of a (C, X, Y, Z) volume.

    `compute` maps (B, C, *size) to (B, F, *size). The result comes as X planes of (Y, Z, F).
    """
    shape = volume.shape[1:]
    volume = pad_centred(volume, size)
    offsets = [(padded - side) // 2 for padded, side in zip(volume.shape[1:], shape, strict=True)]
    unpadded = [slice(offset, offset + side) for offset, side in zip(offsets, shape, strict=True)]
    xs, ys, zs = (
        window_weights(side, window, settings.overlap, volume)
        for side, window in zip(volume.shape[1:], size, strict=True)
    )
    corners = list(product(ys, zs))
    slab: Tensor | None = None  # (size[0], Y, Z, F)
    batches = ShrinkingBatches(settings.batch)

    def outputs_at(x: int, batch: Sequence[tuple[int, int]]) -> Tensor:
        windows = [volume[:, x : x + size[0], y : y + size[1], z : z + size[2]] for y, z in batch]
        return compute(torch.stack(windows))

    for x, next_x in pairwise([*xs, volume.shape[1]]):
        for batch, outputs in batches.map(partial(outputs_at, x), corners):
            for (y, z), output in zip(batch, outputs, strict=True):
                if slab is None:
                    slab_shape = size[0], *volume.shape[2:], len(output)
                    claim_memory(math.prod(slab_shape) * volume.itemsize if volume.is_cpu else 0)
                    slab = volume.new_zeros(slab_shape)
                weight = xs[x][:, None, None] * ys[y][:, None] * zs[z]
                target = slab[:, y : y + size[1], z : z + size[2]]
                target.addcmul_(output.movedim(0, -1), weight[..., None])
            del outputs, output  # frees them before the next batch
        assert slab is not None
        finished = next_x - x
        for plane in range(finished):
            if unpadded[0].start <= x + plane < unpadded[0].stop:
                yield slab[plane, unpadded[1], unpadded[2]].clone()
        for plane in range(size[0]):
            slab[plane] = slab[plane + finished] if plane + finished < size[0] else 0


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
        with full_precision(plane.device):
            logits = F.linear(plane, head.weight, head.bias) if head_last else plane
        yield box, logits


def finite_planes(model: LoadedModel, planes: Planes) -> Planes:
    """Passes the planes on, and checks them at the end, so that the device synchronises once."""
    total = model.weight.new_zeros(())
    for box, logits in planes:
        total = total + logits.sum()
        yield box, logits
    require_finite(model, total.item())


@torch.no_grad()
def most_probable(
    logits: Sequence[Planes],
    grid: Grid,
    on_probabilities: OnProbabilities | None = None,
    on_logits: OnLogits | None = None,
) -> Array:
    """Returns the argmax of the models' mean probabilities. Cropped borders are background.

    `on_probabilities` is called with the (y, z, classes) probabilities of each plane, and
    `on_logits` with its logits and its classes, which saves a softmax.
    """
    claim_memory(4 * math.prod(grid.shape))  # the classes, and their copy as label values
    classes, is_single = np.zeros(grid.shape, np.int16), len(logits) == 1
    for box, values in logits[0] if is_single else _mean_probabilities(logits, grid):
        classes[box] = values.max(-1).indices.cpu().numpy()
        if on_logits:
            on_logits(box, values if is_single else values.log(), classes[box])
        if on_probabilities:
            on_probabilities(box, (values.softmax(-1) if is_single else values).cpu().numpy())
    return classes


def _mean_probabilities(logits: Sequence[Planes], grid: Grid) -> Planes:
    def plane_index(plane: tuple[Box, Tensor]) -> int:
        return plane[0][0]

    for x, group in groupby(heapq.merge(*logits, key=plane_index), plane_index):
        planes = [*group]
        total = planes[0][1].new_zeros(*grid.shape[1:], planes[0][1].shape[-1])
        total[..., 0] = len(logits)
        for (_, y, z), plane_logits in planes:
            total[y, z, 0] -= 1
            total[y, z] += plane_logits.softmax(-1)
        yield (x, slice(None), slice(None)), total.div_(len(logits))


def _resample(planes: Iterator[Tensor], source: Grid, target: Grid) -> Planes:
    """Resamples a stream of (Y, Z, F) planes trilinearly, where the source covers the target."""
    spans, taps = [], []
    for coordinates, side in zip(positions(target, source), source.shape, strict=True):
        covered = np.flatnonzero((coordinates >= -0.501) & (coordinates <= side - 0.499))
        if not covered.size:
            return
        spans.append(slice(covered[0], covered[-1] + 1))
        taps.append(neighbours(coordinates[covered], side))
    buffered: dict[int, Tensor] = {}
    indexed = enumerate(planes)
    for x, (below, above, weight) in enumerate(zip(*taps[0], strict=True), start=spans[0].start):
        while above not in buffered:
            buffered = {index: plane for index, plane in buffered.items() if index >= below}
            buffered.update([next(indexed)])
        plane = (
            torch.lerp(buffered[below], buffered[above], float(weight))
            if weight
            else buffered[below]
        )
        yield (x, spans[1], spans[2]), interpolate(interpolate(plane, 0, *taps[1]), 1, *taps[2])


def interpolate(values: Tensor, axis: int, below: Array, above: Array, weight: Array) -> Tensor:
    """Interpolates three-dimensional values along one axis, between `grids.neighbours`."""
    lower = values.index_select(axis, to_device(below, values.device))
    if not weight.any():
        return lower
    upper = values.index_select(axis, to_device(above, values.device))
    return lower.lerp_(upper, to_device_of(weight, values).view(-1, *[1] * (2 - axis)))
