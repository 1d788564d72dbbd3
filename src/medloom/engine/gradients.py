"""The gradient of the global batch, from its micro-batches on every process."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from medloom.core import ranks
from medloom.core.collectives import sum_over_ranks
from medloom.engine.contrastive import backward_contrastive
from medloom.engine.hardware import Hardware
from medloom.engine.method import Batch, ContrastiveObjective, Objective


def backward(
    objective: Objective,
    network: nn.Module,
    micro_batches: list[Batch],
    batch_size: int,
    hardware: Hardware,
    scaler: torch.GradScaler,
) -> dict[str, Tensor]:
    """Leaves the gradient in the network, and returns each term's mean over the global batch."""
    if isinstance(objective, ContrastiveObjective):
        terms = backward_contrastive(
            objective, network, micro_batches, batch_size, hardware, scaler
        )
    else:
        terms = _accumulate(objective, network, micro_batches, batch_size, hardware, scaler)
    if ranks.world_size() > 1:
        _add_up_gradients([weight for weight in network.parameters() if weight.requires_grad])
    return dict(zip(terms, sum_over_ranks(torch.stack([*terms.values()])), strict=True))


def _accumulate(
    objective: Objective,
    network: nn.Module,
    micro_batches: list[Batch],
    batch_size: int,
    hardware: Hardware,
    scaler: torch.GradScaler,
) -> dict[str, Tensor]:
    """This process's share of the gradient and of each term."""
    counts: dict[str, Any] = defaultdict(int)
    for batch in micro_batches:
        for name, count in objective.counts(batch).items():
            counts[name] += count
    counts = {name: sum_over_ranks(count).clamp(min=1) for name, count in counts.items()}

    terms: dict[str, Any] = defaultdict(float)
    for batch in map(objective.augment, micro_batches):
        with hardware.autocast():
            sums = objective.losses(network, batch)
        shares = {name: total / counts.get(name, batch_size) for name, total in sums.items()}
        scaler.scale(torch.stack([*shares.values()]).sum()).backward()
        for name, share in shares.items():
            terms[name] += share.detach()
    return terms


def _add_up_gradients(weights: list[nn.Parameter]) -> None:
    """One all-reduce, always in the same order.

    DDP regroups its buckets after the first step, which changes the bits of a resumed run.
    """
    present = sum_over_ranks(torch.tensor([int(own.grad is not None) for own in weights]))
    own = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
    summed = sum_over_ranks(torch.cat([*map(torch.flatten, own)]))
    totals = summed.split([*map(torch.numel, own)])
    for weight, gradient, total, anywhere in zip(
        weights, own, totals, present.tolist(), strict=True
    ):
        # A gradient that no process has stays absent, or weight decay would act on its weight.
        weight.grad = gradient.copy_(total.view(gradient.shape)) if anywhere else None
