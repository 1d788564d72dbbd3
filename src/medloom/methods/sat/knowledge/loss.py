"""The two contrastive losses, as means. They treat a repeated term differently, as published."""

import torch
from torch import Tensor


def text_loss(logits: Tensor, terms: Tensor) -> Tensor:
    """All n pairs of one term are each other's answers, each with the weight 1/√n."""
    same = (terms[:, None] == terms).to(logits.dtype)
    weights = same / same.sum(1, keepdim=True).sqrt()
    return -(weights * (logits.log_softmax(0) + logits.log_softmax(1))).sum() / (2 * len(terms))


def atlas_loss(logits: Tensor, terms: Tensor) -> Tensor:
    """Other masks of the same term are left out: they are neither answers nor rivals."""
    repeats = (terms[:, None] == terms).fill_diagonal_(False)
    logits = logits.masked_fill(repeats, -torch.inf)
    return -(logits.log_softmax(0).diagonal() + logits.log_softmax(1).diagonal()).mean() / 2
