"""Computes the gradient of the global batch, by gradient accumulation and an all-reduce."""

from collections import defaultdict
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from medloom.core import ranks
from medloom.core.tensors import concat_over_ranks, sum_over_ranks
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
    """Sets the network's gradients, and returns each loss term's mean over the global batch."""
    arguments = network, micro_batches, batch_size, hardware, scaler
    if isinstance(objective, ContrastiveObjective):
        terms = _accumulate_contrastive(objective, *arguments)
    else:
        terms = _accumulate(objective, *arguments)
    if ranks.world_size() > 1:
        _all_reduce_gradients([weight for weight in network.parameters() if weight.requires_grad])
    return dict(zip(terms, sum_over_ranks(torch.stack([*terms.values()])), strict=True))


def _accumulate(
    objective: Objective,
    network: nn.Module,
    micro_batches: list[Batch],
    batch_size: int,
    hardware: Hardware,
    scaler: torch.GradScaler,
) -> dict[str, Tensor]:
    """Accumulates this rank's gradients, and returns its contribution to each loss term."""
    counts: dict[str, Any] = defaultdict(int)
    for batch in micro_batches:
        for name, count in objective.counts(batch).items():
            counts[name] += count
    counts = {name: sum_over_ranks(count).clamp(min=1) for name, count in counts.items()}

    terms: dict[str, Any] = defaultdict(float)
    for batch in map(objective.augment, micro_batches):
        with hardware.autocast():
            sums = objective.losses(network, batch)
        contributions = {name: total / counts.get(name, batch_size) for name, total in sums.items()}
        scaler.scale(torch.stack([*contributions.values()]).sum()).backward()
        for name, contribution in contributions.items():
            terms[name] += contribution.detach()
    return terms


def _all_reduce_gradients(parameters: list[nn.Parameter]) -> None:
    """Sums the gradients over all ranks in one all-reduce, always in the same order.

    DDP rebuilds its buckets after the first step, so a resumed run would not be bitwise identical.
    """
    present = sum_over_ranks(torch.tensor([int(weight.grad is not None) for weight in parameters]))
    gradients = [
        torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for parameter in parameters
    ]
    summed = sum_over_ranks(torch.cat([*map(torch.flatten, gradients)]))
    totals = summed.split([*map(torch.numel, gradients)])
    for parameter, gradient, total, is_present in zip(
        parameters, gradients, totals, present.tolist(), strict=True
    ):
        # A gradient that is None on every rank stays None, or weight decay would be applied.
        parameter.grad = gradient.copy_(total.view(gradient.shape)) if is_present else None


def _accumulate_contrastive(
    objective: ContrastiveObjective,
    network: nn.Module,
    micro_batches: list[Batch],
    batch_size: int,
    hardware: Hardware,
    scaler: torch.GradScaler,
) -> dict[str, Tensor]:
    """Does the same as `_accumulate` for a loss that compares each sample with the global batch.

    Summing per-micro-batch losses would give each sample fewer negatives. So, as in gradient
    caching (Gao et al., 2021, arXiv:2101.06983), all micro-batches are embedded first, and each is
    then run again to backpropagate its part of the gradient.
    """
    seeds = torch.randint(2**31, (len(micro_batches),)).tolist()

    def embed(index: int) -> Batch:
        torch.manual_seed(seeds[index])  # the same dropout in both passes
        batch = objective.augment(micro_batches[index])
        with hardware.autocast():
            return objective.embed(network, batch)

    # The last micro-batch keeps its activations, so it needs only one forward pass.
    *earlier, last = range(len(micro_batches))
    with torch.no_grad():
        cached = [embed(index) for index in earlier]
    parts = [*cached, embed(last)]
    differentiable = [key for key, rows in parts[-1].items() if rows.requires_grad]
    for part, key in product(cached, differentiable):
        part[key].requires_grad_()
    local = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
    counts = ranks.gather(len(next(iter(local.values()))))
    gathered = {key: concat_over_ranks(rows, counts) for key, rows in local.items()}

    # Every rank computes the whole loss, and the gradients are then summed over ranks.
    divisor = batch_size * ranks.world_size()
    sums = objective.losses(network, gathered)
    contributions = {name: total / divisor for name, total in sums.items()}
    scaler.scale(torch.stack([*contributions.values()]).sum()).backward()
    for index, part in zip(earlier, cached, strict=True):
        recomputed = {key: rows for key, rows in embed(index).items() if key in differentiable}
        torch.autograd.backward([*recomputed.values()], [part[key].grad for key in recomputed])
    return {name: contribution.detach() for name, contribution in contributions.items()}
