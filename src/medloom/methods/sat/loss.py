"""Dice and binary cross-entropy, for each prompt by itself."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from medloom.networks.ops.norms import at_least_float32

LOGITS_AT_ONCE = 2**24
SMOOTH = 1e-7


def level_weights(levels: int) -> list[float]:
    """Each level counts half as much as the finer one before it."""
    return [2 ** (levels - 1 - level) / (2**levels - 1) for level in range(levels)]


def dice_and_bce(logits: Tensor, targets: Tensor, counted: Tensor | None = None) -> Tensor:
    """(2, N), from (N, voxels) logits and masks. `counted` marks the voxels that were labelled."""
    logits = at_least_float32(logits)
    targets = targets.to(logits.dtype)
    p, bce = logits.sigmoid(), F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    if counted is not None:
        p, bce = p * counted, bce * counted * (len(counted) / counted.sum().clamp(min=1))
    overlap, sizes = (p * targets).sum(1), p.square().sum(1) + targets.sum(1)
    return torch.stack([1 - (2 * overlap + SMOOTH) / (sizes + SMOOTH), bce.mean(1)])


def mask_losses(
    vectors: Tensor, features: Tensor, targets: Tensor, counted: Tensor | None = None
) -> Tensor:
    """`dice_and_bce` of one crop: (N, C) vectors, (C, X, Y, Z) features, (N, X, Y, Z) targets.

    Large logits are made a few prompts at a time, and again for the gradient.
    """
    voxels, counted = features.flatten(1), None if counted is None else counted.flatten()

    def losses(some: Tensor, wanted: Tensor) -> Tensor:
        return dice_and_bce(some @ voxels, wanted.flatten(1), counted)

    if (at_once := max(1, LOGITS_AT_ONCE // voxels.shape[1])) >= len(vectors):
        return losses(vectors, targets)
    parts = zip(vectors.split(at_once), targets.split(at_once), strict=True)
    return torch.cat([checkpoint(losses, *part, use_reentrant=False) for part in parts], dim=1)
