"""Test-time augmentation (TTA) by flipping, which never turns a left structure into a right one.

In a flipped scan the left kidney looks like the right, so such labels are swapped back. But no
model has seen a liver on the left. A flipped view is therefore used only if it largely agrees with
the original: it may move a border, but never renames or erases a structure.
"""

import re
from collections.abc import Sequence
from functools import partial
from itertools import combinations

import numpy as np
import torch
from torch import Tensor, nn

from medloom.data.labels import label_key
from medloom.io.volume import Array
from medloom.networks.heads import Segmenter
from medloom.networks.ops.convolutions import Pointwise
from medloom.tasks.segmentation.metrics import dice

MIN_DICE = 0.7
"""The Dice that each structure must reach between a flipped view and the original."""
MIN_VOXELS = 8
"""Smaller structures need not agree. It counts every eighth voxel, in both views together."""

_SIDES = {"left": "right", "l": "r", "lt": "rt", "sinister": "dexter"}
_SIDES |= {right: left for left, right in _SIDES.items()}


def _words(name: str) -> str:
    return label_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))


def other_side(name: str) -> str | None:
    """Returns `kidney r` for `Kidney_L`, and None for a name without a side."""
    swapped = re.sub(r"\w+", lambda word: _SIDES.get(word[0], word[0]), _words(name))
    return None if swapped == _words(name) else swapped


def opposite_indices(names: Sequence[str]) -> list[int]:
    """Returns the index of each name's contralateral label, or of itself if there is none."""
    indices: dict[str | None, int] = {_words(name): index for index, name in enumerate(names)}
    return [indices.get(other_side(name), index) for index, name in enumerate(names)]


class FlipTTA(Segmenter):
    """Averages a segmenter's logits over the flips of a patch.

    The features of views that swap left and right get separate channels, and one more channel holds
    the fraction of such views. One linear head then gives the mean logits, so memory still does not
    grow with the number of classes.
    """

    def __init__(
        self, network: Segmenter, labels: Sequence[str], left_right_axis: int, axes: Sequence[int]
    ) -> None:
        """It flips along `left_right_axis` and the other `axes`, in every combination."""
        super().__init__()
        head, dims = network.heads[0], sorted({axis + 2 for axis in (left_right_axis, *axes)})
        assert isinstance(head, nn.Linear)
        self.network, self.left_right_dim = network, left_right_axis + 2
        self.flips = [flip for n in (1, 2, 3) for flip in combinations(dims, n)]
        self.opposites = torch.tensor(opposite_indices(["", *labels]), device=head.weight.device)
        weight, bias = head.weight.detach(), head.bias.detach()
        both = Pointwise(2 * head.in_features + 1, head.out_features, device="meta")
        columns = [weight, weight[self.opposites], (bias[self.opposites] - bias)[:, None]]
        both.weight, both.bias = nn.Parameter(torch.cat(columns, dim=1)), head.bias
        self.heads = nn.ModuleList([both])

    def decode(self, volumes: Tensor, started: Sequence[Tensor] = ()) -> list[Tensor]:
        original = self.network.decode(volumes)[0]
        expected, unswapped = self._classes(original), original.to(volumes.dtype)
        swapped = torch.zeros_like(unswapped)
        views, swaps = (volumes.new_full((len(volumes), 1, 1, 1, 1), n) for n in (1, 0))
        for dims in self.flips:
            features = self.network.decode(volumes.flip(dims))[0].flip(dims)
            predicted, is_swapped = self._classes(features), self.left_right_dim in dims
            predicted = self.opposites[predicted] if is_swapped else predicted
            agrees = torch.stack([*map(self._agree, expected, predicted)]).view_as(views)
            (swapped if is_swapped else unswapped).add_(features * agrees)
            views += agrees
            swaps += agrees * is_swapped
        return [torch.cat([unswapped, swapped, swaps.expand_as(swapped[:, :1])], 1).div_(views)]

    def _classes(self, features: Tensor) -> Tensor:
        return self.network.heads[0](features[:, :, ::2, ::2, ::2]).argmax(1).flatten(1)

    def _agree(self, expected: Tensor, predicted: Tensor) -> Tensor:
        bincount = partial(torch.bincount, minlength=len(self.opposites))
        total = bincount(expected) + bincount(predicted)
        overlap = bincount(expected[expected == predicted])
        return ((2 * overlap >= MIN_DICE * total) | (total < MIN_VOXELS)).all()


def average_flipped_mask(original: Array, flipped: Array) -> Array:
    """Averages two probability maps of one structure, if they agree. Both are on the same grid."""
    return (original + flipped) / 2 if dice(original > 0.5, flipped > 0.5) >= MIN_DICE else original


def average_flipped_labels(
    original: Array, flipped: Array, names: Sequence[str], multi_label: bool
) -> Array:
    """Averages one case's probabilities. A class that names a side keeps its original value."""
    has_no_side = np.array([other_side(name) is None for name in names])
    mean = np.where(has_no_side, (original + flipped) / 2, original)
    if not multi_label and mean[has_no_side].any():
        mean[has_no_side] *= original[has_no_side].sum() / mean[has_no_side].sum()
    return mean
