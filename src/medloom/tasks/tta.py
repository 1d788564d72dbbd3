"""Mirroring at test time, which never turns a left structure into a right one.

In a mirror the left kidney looks like the right, so such labels change places. But a liver on the
left is something that no model has seen. So a mirrored view counts only where it finds much the
same as the plain one: it may move a border, and never renames or erases a structure.
"""

import re
from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from torch import Tensor, nn

from medloom.data.labels import label_key
from medloom.io.volume import Array
from medloom.networks.heads import Segmenter
from medloom.networks.ops.convolutions import Pointwise
from medloom.tasks.segmentation.metrics import dice

LEAST_DICE = 0.7
"""Between a mirrored view's structure and the plain view's."""
FEW_VOXELS = 8
"""Of every eighth voxel, in both views together. So small a structure has no say."""

_SIDES = {"left": "right", "l": "r", "lt": "rt", "sinister": "dexter"}
_SIDES |= {right: left for left, right in _SIDES.items()}


def _words(name: str) -> str:
    return label_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))


def other_side(name: str) -> str | None:
    """`Kidney_L` gives `kidney r`. None for a name without a side."""
    swapped = re.sub(r"\w+", lambda word: _SIDES.get(word[0], word[0]), _words(name))
    return None if swapped == _words(name) else swapped


def twins_of(names: Sequence[str]) -> list[int]:
    """The place of each name's other side, or else its own."""
    places: dict[str | None, int] = {_words(name): place for place, name in enumerate(names)}
    return [places.get(other_side(name), place) for place, name in enumerate(names)]


class Mirrored(Segmenter):
    """A segmenter's mean over a window's mirror images.

    The features of the views that swap sides stand beside the others', with their share. One
    linear head then gives the mean logits, so memory still does not grow with the classes.
    """

    def __init__(
        self, network: Segmenter, labels: Sequence[str], sideways: int, axes: Sequence[int]
    ) -> None:
        """It mirrors along the axis `sideways`, and along the other `axes`."""
        super().__init__()
        head, dims = network.heads[0], sorted({own + 2 for own in (sideways, *axes)})
        assert isinstance(head, nn.Linear)
        self.network, self.sideways = network, sideways + 2
        self.mirrors = [own for n in (1, 2, 3) for own in combinations(dims, n)]
        self.twins = torch.tensor(twins_of(["", *labels]), device=head.weight.device)
        weight, bias = head.weight.detach(), head.bias.detach()
        both = Pointwise(2 * head.in_features + 1, head.out_features, device="meta")
        columns = [weight, weight[self.twins], (bias[self.twins] - bias)[:, None]]
        both.weight, both.bias = nn.Parameter(torch.cat(columns, dim=1)), head.bias
        self.heads = nn.ModuleList([both])

    def decode(self, volumes: Tensor) -> list[Tensor]:
        plain = self.network.decode(volumes)[0]
        seen, kept = self._classes(plain), plain.to(volumes.dtype)
        swapped = torch.zeros_like(kept)
        views, swaps = (volumes.new_full((len(volumes), 1, 1, 1, 1), n) for n in (1, 0))
        for dims in self.mirrors:
            features = self.network.decode(volumes.flip(dims))[0].flip(dims)
            found, is_swapped = self._classes(features), self.sideways in dims
            found = self.twins[found] if is_swapped else found
            counts = torch.stack([*map(self._agree, seen, found)]).view_as(views)
            (swapped if is_swapped else kept).add_(features * counts)
            views += counts
            swaps += counts * is_swapped
        return [torch.cat([kept, swapped, swaps.expand_as(kept[:, :1])], dim=1).div_(views)]

    def _classes(self, features: Tensor) -> Tensor:
        return self.network.heads[0](features[:, :, ::2, ::2, ::2]).argmax(1).flatten(1)

    def _agree(self, seen: Tensor, found: Tensor) -> Tensor:
        first, second, shared = (
            own.bincount(minlength=len(self.twins)) for own in (seen, found, seen[seen == found])
        )
        return ((2 * shared >= LEAST_DICE * (first + second)) | (first + second < FEW_VOXELS)).all()


def mean_mask(plain: Array, mirrored: Array) -> Array:
    """Of one structure's two probabilities, which lie on the same grid."""
    return (plain + mirrored) / 2 if dice(plain > 0.5, mirrored > 0.5) >= LEAST_DICE else plain


def mean_labels(plain: Array, mirrored: Array, names: Sequence[str], multi_label: bool) -> Array:
    """Of one case's probabilities. A class that names a side keeps the plain view's."""
    is_free = np.array([other_side(name) is None for name in names])
    mean = np.where(is_free, (plain + mirrored) / 2, plain)
    if not multi_label and mean[is_free].any():
        mean[is_free] *= plain[is_free].sum() / mean[is_free].sum()
    return mean
