"""The confidence of a mask: the mean, over its labels, of the mean probability of their voxels.

With calibrated probabilities, that is the expected precision, which is close to the expected Dice.
"""

import math
from collections.abc import Collection
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from medloom.core.memory import claim_memory
from medloom.core.settings import Shape
from medloom.inference.sliding_window import Box
from medloom.io.volume import Array

LEVELS = 255


class MaskConfidence:
    """Keeps each voxel's probability in a byte, until postprocessing has chosen the voxels."""

    def __init__(self, shape: Shape) -> None:
        claim_memory(math.prod(shape))
        self._probabilities = np.zeros(shape, np.uint8)
        self._of_empty_mask = 1.0

    def add(self, box: Box, logits: Tensor, classes: Array) -> None:
        """Takes a plane's (y, z, classes) logits, and their argmax."""
        if (is_labelled := classes > 0).any():
            largest = logits[torch.from_numpy(is_labelled)].softmax(-1).amax(-1).cpu().numpy()
            self._probabilities[box][is_labelled] = np.rint(LEVELS * largest)
            self._of_empty_mask = 0
        elif self._of_empty_mask:
            margin = (logits[..., 0] - logits[..., 1:].amax(-1)).min()
            self._of_empty_mask = min(self._of_empty_mask, margin.sigmoid().item())

    def of(self, classes: Array, count: int, expected: Collection[int] = ()) -> float:
        """`count` includes the background. An `expected` class that is absent scores 0."""
        voxels, sums = np.zeros((2, count))
        for plane, probabilities in zip(classes, self._probabilities, strict=True):
            is_labelled = plane > 0
            voxels += np.bincount(plane[is_labelled], minlength=count)
            sums += np.bincount(plane[is_labelled], probabilities[is_labelled], count)
        scored = {*np.flatnonzero(voxels).tolist(), *expected}
        means = [sums[index] / max(voxels[index], 1) / LEVELS for index in scored]
        return fmean(means) if means else self._of_empty_mask
