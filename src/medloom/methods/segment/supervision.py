"""The losses of a batch under deep supervision, with each sample's Dice or with batch Dice."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from medloom.engine.method import Batch
from medloom.methods.feature_cache import cached_features
from medloom.methods.global_batch import GlobalBatchObjective
from medloom.methods.segment.loss import (
    LossTerms,
    batch_dice_loss,
    cross_entropy_and_dice,
    loss_terms,
)
from medloom.networks.heads import Segmenter


class BatchDice(GlobalBatchObjective):
    """A Dice loss over the global batch, which gradient accumulation does not change."""

    def embed(self, network: nn.Module, batch: Batch) -> Batch:
        by_scale = [loss_terms(*scale) for scale in _scales(network, batch)]
        stacked = (torch.stack(term, dim=1) for term in zip(*by_scale, strict=True))
        return dict(zip(LossTerms._fields, stacked, strict=True))  # each is (B, scales, ...)

    def losses(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        cross_entropy = batch["cross_entropy"]
        dice = len(cross_entropy) * batch_dice_loss(batch["overlap"], batch["total"])
        return _over_scales(torch.stack([cross_entropy.sum(0), dice], dim=1).unbind())


def _scales(network: nn.Module, batch: Batch) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """Yields the logits and the masks at each scale of deep supervision, and the known labels."""
    assert isinstance(network, Segmenter)
    for logits in network.logits_by_scale(batch["image"], cached_features(batch)):
        x, y, z = np.floor_divide(batch["mask"].shape[1:], logits.shape[2:]).tolist()
        yield logits, batch["mask"][:, ::x, ::y, ::z], batch.get("known")


def _over_scales(by_scale: Sequence[Tensor]) -> dict[str, Tensor]:
    """Averages each scale's cross-entropy and Dice loss, with weights that halve at each."""
    weights = [0.5**scale for scale in range(len(by_scale))]
    weighted = [weight * loss for weight, loss in zip(weights, by_scale, strict=True)]
    terms = torch.stack(weighted).sum(0) / sum(weights)
    return {"cross_entropy": terms[0], "dice": terms[1]}


def summed_losses(network: nn.Module, batch: Batch) -> dict[str, Tensor]:
    scales = _scales(network, batch)
    return _over_scales([torch.stack(cross_entropy_and_dice(*scale)).sum(1) for scale in scales])
