"""SAT's loss: Dice plus binary cross-entropy for each prompt, with deep supervision."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from medloom.networks.ops.norms import at_least_float32
from medloom.tasks.prompted_segmentation.model import fused_logits

LOGITS_PER_CHUNK = 2**24
SMOOTH = 1e-7
LOSS_NAMES = ("dice", "dice_of_absent", "bce")
"""An absent structure's Dice loss stays near 1 whatever is predicted, so it is logged apart."""


def level_weights(levels: int) -> list[float]:
    """Returns the deep supervision weights, which halve at each coarser level."""
    return [2 ** (levels - 1 - level) / (2**levels - 1) for level in range(levels)]


def loss_terms(logits: Tensor, targets: Tensor, valid: Tensor | None = None) -> Tensor:
    """Takes (N, voxels) logits, of which `valid` marks the annotated voxels.

    Returns (4, N): the overlap, the predicted size, the true size and the mean cross-entropy.
    """
    logits = at_least_float32(logits)
    targets = targets.to(logits.dtype)
    p, bce = logits.sigmoid(), F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    if valid is not None:
        p, bce = p * valid, bce * valid * (len(valid) / valid.sum().clamp(min=1))
    return torch.stack([(p * targets).sum(1), p.square().sum(1), targets.sum(1), bce.mean(1)])


def dice_and_bce(terms: Tensor) -> Tensor:
    overlap, predicted, true, bce = terms
    return torch.stack([1 - (2 * overlap + SMOOTH) / (predicted + true + SMOOTH), bce])


def patch_terms(
    levels: Sequence[tuple[Tensor, Tensor]], targets: Tensor, valid: Tensor | None = None
) -> Tensor:
    """Scores (N, X, Y, Z) targets, given each fused level's (N, C) vectors and its features.

    Large logits are computed a few prompts at a time, with gradient checkpointing.
    """
    valid = None if valid is None else valid.flatten()

    def terms(prompts: slice) -> Tensor:
        [logits] = fused_logits([(v[None, prompts], features[None]) for v, features in levels])
        return loss_terms(logits.flatten(1), targets[prompts].flatten(1), valid)

    if (size := max(1, LOGITS_PER_CHUNK // targets.shape[1:].numel())) >= len(targets):
        return terms(slice(None))
    chunks = (slice(first, first + size) for first in range(0, len(targets), size))
    return torch.cat([checkpoint(terms, chunk, use_reentrant=False) for chunk in chunks], dim=1)


def named_losses(terms: Tensor, bce_weight: float) -> dict[str, Tensor]:
    """Sums the losses of (levels, 4, N) terms over the N masks."""
    dices, bces = dice_and_bce(terms.transpose(0, 1))
    is_present = terms[:, 2] > 0
    losses = torch.stack([dices * is_present, dices * ~is_present, bce_weight * bces]).sum(2)
    by_level = zip(level_weights(len(terms)), losses.T, strict=True)
    return dict(zip(LOSS_NAMES, torch.stack([w * x for w, x in by_level]).sum(0), strict=True))


def batch_losses(terms: Tensor, structures: Tensor, bce_weight: float) -> dict[str, Tensor]:
    """Treats the batch as one volume, and returns the mean losses of its structures.

    `terms` is (levels, 4, N), and `structures` says which one each of the N masks shows, or is −1.
    """
    is_same = (structures[:, None] == structures) & (structures >= 0)
    is_first = is_same.diagonal() & ~is_same.tril(-1).any(1)
    members = is_same.to(terms.dtype)
    sums = terms @ members
    pooled = torch.cat([sums[:, :3], sums[:, 3:] / members.sum(0).clamp(min=1)], dim=1)
    # All but a structure's first mask are zeroed, which gives them no loss.
    losses = named_losses(pooled * is_first, bce_weight)
    return {name: loss / is_first.sum().clamp(min=1) for name, loss in losses.items()}
