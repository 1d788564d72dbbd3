"""Cross-entropy plus Dice, as in MONAI's UNETR scripts, which HySparK fine-tunes with."""

import torch
from torch import Tensor

from medloom.networks.ops.norms import at_least_float32


def cross_entropy_and_dice(
    logits: Tensor, masks: Tensor, known: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The two losses of each sample, each (B,).

    `logits` is (B, L, X, Y, Z) for L classes, the background first. `masks` is (B, X, Y, Z), and
    negative where a voxel does not count. `known`, (B, L), is false for a class that a sample's
    source does not label: there it is taught as neither present nor absent.
    """
    # Classes before voxels in memory: a softmax over a few adjacent values is slow.
    logits = at_least_float32(logits).flatten(2).contiguous()  # (B, L, voxels)
    masks = masks.flatten(1)[:, None]
    counts = masks >= 0
    log_p = logits.log_softmax(1)
    if known is not None:
        log_p = _fold_into_background(log_p, known)
    cross_entropy = -(log_p.gather(1, masks.clamp(min=0)) * counts).sum((1, 2))

    p = log_p.exp() * counts
    truth = masks == torch.arange(logits.shape[1], device=masks.device)[:, None]
    dice = 1 - 2 * (p * truth).sum(-1) / ((p * p).sum(-1) + truth.sum(-1) + 1e-6)  # (B, L)
    dice = dice.mean(1) if known is None else (dice * known).sum(1) / known.sum(1)
    return cross_entropy / counts.sum((1, 2)).clamp(min=1), dice


def _fold_into_background(log_p: Tensor, known: Tensor) -> Tensor:
    """What a source calls background may be any class it does not label (Shi et al., 2021)."""
    unknown = log_p[:, 1:].masked_fill(known[:, 1:, None], -torch.inf)
    background = torch.cat([log_p[:, :1], unknown], dim=1).logsumexp(1, keepdim=True)
    return torch.cat([background, log_p[:, 1:]], dim=1)
