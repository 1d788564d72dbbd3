"""Cross-entropy and soft Dice, for each sample or over the whole batch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from medloom.core.autocast import full_precision
from medloom.networks.ops.convolutions import outermost_axis
from medloom.networks.ops.norms import at_least_float32

SMOOTH = 1e-6


class LossTerms(NamedTuple):
    """All that the losses need from each of B samples, for L classes with the background first."""

    cross_entropy: Tensor
    """(B,), the mean over the sample's voxels."""
    overlap: Tensor
    """(B, L), the numerator of soft Dice."""
    total: Tensor
    """(B, L), its squared denominator."""


def loss_terms(logits: Tensor, masks: Tensor, known: Tensor | None = None) -> LossTerms:
    """`logits` is (B, L, X, Y, Z). `masks` is (B, X, Y, Z), and negative at an ignored voxel.

    `known`, (B, L), is false for a class that a sample's data set does not annotate: there it is
    treated as neither present nor absent.
    """
    # The order of the voxels is immaterial, so they are taken as they lie in memory.
    axis, (batch, labels) = outermost_axis(logits), logits.shape[:2]
    logits, masks = logits.movedim(2 + axis, 2), masks.movedim(1 + axis, 1)
    classes, planes = masks.clamp(min=0).flatten(1), masks.shape[1]
    with full_precision(logits.device):
        # Put classes before voxels in memory, because a softmax over a few adjacent values is slow.
        p = at_least_float32(logits.flatten(2).contiguous()).softmax(1)  # (B, L, voxels)
        valid = (masks >= 0).flatten(1).to(p.dtype)
        p_true, squares = p.gather(1, classes[:, None])[:, 0], (p * p @ valid[..., None])[..., 0]
        if known is not None:
            # The marginal loss (Shi et al., 2021): the background may be any unannotated class.
            merged = F.pad(1 - known[:, 1:].to(p.dtype), (1, 0), value=1)
            background = (merged[:, None] @ p)[:, 0]
            p_true = background.where(classes == 0, p_true)
            first = (background.square() * valid).sum(1, keepdim=True)
            squares = torch.cat([first, squares[:, 1:] * known[:, 1:]], dim=1)

    def by_class(values: Tensor) -> Tensor:
        # Each plane has its own sums, since one running sum would lose its last terms.
        index, sums = classes.view(batch, planes, -1), values.new_zeros(batch, planes, labels)
        return sums.scatter_add(2, index, values.view_as(index)).sum(1)

    log_p = p_true.clamp(min=torch.finfo(p.dtype).tiny).log()
    cross_entropy = -(log_p * valid).sum(1) / valid.sum(1).clamp(min=1)
    return LossTerms(cross_entropy, 2 * by_class(p_true * valid), squares + by_class(valid))


def cross_entropy_and_dice(
    logits: Tensor, masks: Tensor, known: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the (B,) losses of MONAI's UNETR scripts, with which HySparK is fine-tuned."""
    terms = loss_terms(logits, masks, known)
    dice = 1 - terms.overlap / (terms.total + SMOOTH)
    dice = dice.mean(1) if known is None else (dice * known).sum(1) / known.sum(1)
    return terms.cross_entropy, dice


def batch_dice_loss(overlap: Tensor, total: Tensor) -> Tensor:
    """Takes (B, ..., L) terms, and treats the batch as one volume. The background is left out.

    A sample's own Dice has no gradient for a label that the sample lacks. Here its false positives
    count against the label's voxels in the other samples.
    """
    return (1 - overlap.sum(0) / (total.sum(0) + SMOOTH))[..., 1:].mean(-1)
