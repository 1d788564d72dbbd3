"""Finds the orientation of a thick-slice scan in which a segmenter is most confident.

A header does not say how an oblique plane lies in the anatomy. Training on every orientation
would solve that too, but takes several times as many steps.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from medloom.core.settings import Shape
from medloom.data.augmentation.patches import PatchLocation
from medloom.data.turns import quarter_turns
from medloom.inference.settings import SlidingWindowSettings
from medloom.inference.sliding_window import sliding_window
from medloom.io.volume import Array
from medloom.networks.heads import Segmenter

MIN_GAIN = 0.02
"""The header's orientation is kept unless another has this much more confidence."""
MIN_RELATIVE_GAIN = 0.5
"""The gain must also be this fraction of 1 − confidence, since a weak model's is noisy."""


class Turned(Segmenter):
    """Rotates each patch by one of `quarter_turns`, and rotates the network's features back."""

    def __init__(self, network: Segmenter, turn: Array) -> None:
        super().__init__()
        self.network, self.heads = network, network.heads
        self._order = abs(turn).argmax(0)
        self._flips = (2 + np.flatnonzero(turn.sum(0) < 0)).tolist()

    def patch_size(self, trained: Shape) -> Shape:
        """Returns the size in the scan of a patch that has the `trained` size once rotated."""
        x, y, z = np.array(trained)[self._order.argsort()].tolist()
        return x, y, z

    def decode(self, volumes: Tensor, started: Sequence[Tensor] = ()) -> list[Tensor]:
        turned = volumes.permute(0, 1, *2 + self._order).flip(self._flips)
        features = self.network.decode(turned)[0]
        return [features.flip(self._flips).permute(0, 1, *2 + self._order.argsort())]


@torch.no_grad()
def best_turn(
    network: Segmenter,
    voxels: Array,
    patch_size: Shape,
    slice_axis: int,
    batch: int,
    window_size: Shape | None = None,
) -> Array | None:
    """Tries a few slices of (C, X, Y, Z) voxels. None means that no rotation is needed.

    With a `window_size`, one pass finds the foreground, and only a patch around that is rotated.
    """
    slices, depth = voxels.shape[1 + slice_axis], patch_size[slice_axis]
    if depth == 1:  # on the middle slice alone, a 2D network is often confident and wrong
        chosen = np.unique(slices * np.arange(1, 4) // 4)
    else:
        chosen = np.arange(slices)[max(0, slices - depth) // 2 :][:depth]
    slab = torch.from_numpy(voxels.take(chosen, 1 + slice_axis)).to(next(network.parameters()))
    turns, window = quarter_turns(slice_axis), SlidingWindowSettings(overlap=0, batch=batch)
    if window_size:
        logits = torch.stack([*sliding_window(network, slab, window_size, window)])
        slab = slab[:, *_around_foreground(logits, patch_size, slice_axis)]
    confidences = []
    for turn in turns:
        turned = Turned(network, turn)
        planes = sliding_window(turned, slab, turned.patch_size(patch_size), window)
        probabilities = torch.stack([*planes]).softmax(-1).movedim(slice_axis, 0)
        confidences.append(_confidence(probabilities.flatten(1, 2)))
    best = int(np.argmax(confidences))
    min_gain = max(MIN_GAIN, MIN_RELATIVE_GAIN * (1 - confidences[best]))
    return turns[best] if confidences[best] > confidences[0] + min_gain else None


def _around_foreground(logits: Tensor, patch_size: Shape, slice_axis: int) -> list[slice]:
    """Returns a patch's box through all slices of (X, Y, Z, classes) logits, or all if empty."""
    from scipy.ndimage import gaussian_filter

    box = [slice(None)] * 3
    foreground = (logits.argmax(-1) > 0).sum(slice_axis, keepdim=True).float().cpu().numpy()
    if foreground.any():
        # The peak of the density, unlike the centroid, is not moved by stray voxels.
        density = gaussian_filter(foreground, np.floor_divide(patch_size, 8), mode="constant")
        peak = np.array(np.unravel_index(density.argmax(), density.shape))
        starts = PatchLocation.around(peak, density.shape, patch_size).start
        for axis in {0, 1, 2} - {slice_axis}:
            box[axis] = slice(starts[axis], starts[axis] + patch_size[axis])
    return box


def _confidence(probabilities: Tensor) -> float:
    """Returns the mean Dice between (slices, pixels, classes) probabilities and their argmax.

    It is the average of the Dice of all slices together and the mean Dice of each slice.
    """
    chosen = F.one_hot(probabilities.argmax(-1), probabilities.shape[-1])
    overlap, total = 2 * (probabilities * chosen).sum(1), (probabilities + chosen).sum(1)
    together, each = overlap.sum(0) / total.sum(0).clamp(min=1), overlap / total.clamp(min=1)
    return ((together + each.mean(0))[1:].mean() / 2).item()
