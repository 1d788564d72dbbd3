"""Computes the gradient of the global batch, by gradient accumulation and an all-reduce."""

from collections import defaultdict
from contextlib import nullcontext
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from medloom.core import ranks
from medloom.core.tensors import concat_over_ranks, sum_over_ranks
from medloom.engine.exchange import GradientExchange
from medloom.engine.hardware import Hardware
from medloom.engine.method import Batch, ContrastiveObjective, Objective


def backward(
    objective: Objective,
    network: nn.Module,
    micro_batches: list[Batch],
    batch_size: int,
    hardware: Hardware,
    scaler: torch.GradScaler,
    exchange: GradientExchange,
) -> dict[str, Tensor]:
    """Sets the network's gradients, and returns each loss term's mean over the global batch."""
    arguments = network, micro_batches, batch_size, hardware, scaler, exchange
    if isinstance(objective, ContrastiveObjective):
        terms = _accumulate_contrastive(objective, *arguments)
    else:
        terms = _accumulate(objective, *arguments)
    exchange.finish()
    return dict(zip(terms, sum_over_ranks(torch.stack([*terms.values()])), strict=True))


def _accumulate(
    objective: Objective,
    network: nn.Module,
    micro_batches: list[Batch],
    batch_size: int,
    hardware: Hardware,
    scaler: torch.GradScaler,
    exchange: GradientExchange,
) -> dict[str, Tensor]:
    """Accumulates this rank's gradients, and returns its contribution to each loss term."""
    counts: dict[str, Any] = defaultdict(int)
    for batch in micro_batches:
        for name, count in objective.counts(batch).items():
            counts[name] += count
    counts = {name: sum_over_ranks(count).clamp(min=1) for name, count in counts.items()}

    terms: dict[str, Any] = defaultdict(float)
    for number, batch in enumerate(map(objective.augment, micro_batches), start=1):
        with hardware.autocast():
            sums = objective.losses(network, batch)
        contributions = {name: total / counts.get(name, batch_size) for name, total in sums.items()}
        with exchange.last_pass() if number == len(micro_batches) else nullcontext():
            hardware.backward([scaler.scale(torch.stack([*contributions.values()]).sum())])
        for name, contribution in contributions.items():
            terms[name] += contribution.detach()
    return terms


def _accumulate_contrastive(
    objective: ContrastiveObjective,
    network: nn.Module,
    micro_batches: list[Batch],
    batch_size: int,
    hardware: Hardware,
    scaler: torch.GradScaler,
    exchange: GradientExchange,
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
    with nullcontext() if earlier else exchange.last_pass():
        hardware.backward([scaler.scale(torch.stack([*contributions.values()]).sum())])
    for index, part in zip(earlier, cached, strict=True):
        recomputed = {key: rows for key, rows in embed(index).items() if key in differentiable}
        with exchange.last_pass() if index == earlier[-1] else nullcontext():
            hardware.backward([*recomputed.values()], [part[key].grad for key in recomputed])
    return {name: contribution.detach() for name, contribution in contributions.items()}
