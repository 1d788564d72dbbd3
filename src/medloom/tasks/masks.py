"""From a prepared scan to its classes on any parallel grid, a plane at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from medloom.core.settings import Shape
from medloom.data.preparation import neighbours, positions
from medloom.io.volume import Array, Grid, Volume
from medloom.tasks.segmenter import Segmenter
from medloom.tasks.settings import WindowSettings
from medloom.tasks.sliding_window import sliding_window

Box = tuple[int, slice, slice]
"""A part of one plane of a volume."""


@dataclass(frozen=True)
class MaskPredictor:
    network: Segmenter
    crop: Shape
    window: WindowSettings

    @torch.no_grad()
    def classes(
        self,
        prepared: Volume,
        grid: Grid,
        on_probabilities: Callable[[Box, Array], None] | None = None,
    ) -> Array:
        """The most probable class of each voxel of `grid`. What was trimmed off is background.

        `on_probabilities` is handed each plane's (y, z, classes) as it passes.
        """
        classes = np.zeros(grid.shape, np.int16)
        for box, logits in self._logits(prepared, grid):
            classes[box] = logits.max(-1).indices.cpu().numpy()
            if on_probabilities:
                on_probabilities(box, logits.softmax(-1).cpu().numpy())
        return classes

    def _logits(self, prepared: Volume, grid: Grid) -> Iterator[tuple[Box, Tensor]]:
        head = self.network.heads[0]
        assert isinstance(head, torch.nn.Linear)
        volume = torch.from_numpy(prepared.voxels).to(head.weight)
        # Blending and resampling commute with the head, so they take whichever side is narrower.
        head_last = head.out_features > head.in_features
        compute = (lambda x: self.network.decode(x)[0]) if head_last else self.network
        planes = sliding_window(compute, volume, self.crop, self.window)
        for box, plane in _resample(planes, prepared.grid, grid):
            # In half precision, near-ties would go to the lower class.
            with torch.autocast(plane.device.type, enabled=False):
                logits = F.linear(plane, head.weight, head.bias) if head_last else plane
            yield box, logits


def _resample(planes: Iterator[Tensor], source: Grid, target: Grid) -> Iterator[tuple[Box, Tensor]]:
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
