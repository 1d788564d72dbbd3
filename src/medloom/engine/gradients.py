"""The gradient of the global batch, from its micro-batches on every process."""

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


# The gradient of a loss that compares every sample with the whole global batch.
# Adding up the micro-batches' own losses would give each sample fewer negatives. So all are embedded
# first, and then run again with their part of the gradient (Gao et al., 2021, arXiv:2101.06983).


def backward_contrastive(
    objective: ContrastiveObjective,
    network: nn.Module,
    micro_batches: list[Batch],
    batch_size: int,
    hardware: Hardware,
    scaler: torch.GradScaler,
) -> dict[str, Tensor]:
    """This process's share of the gradient and of each term."""
    seeds = torch.randint(2**31, (len(micro_batches),)).tolist()

    def embed(index: int) -> Batch:
        torch.manual_seed(seeds[index])  # the same dropout in both runs
        batch = objective.augment(micro_batches[index])
        with hardware.autocast():
            return objective.embed(network, batch)

    # The last one keeps its activations, and so runs once.
    *earlier, last = range(len(micro_batches))
    with torch.no_grad():
        cached = [embed(index) for index in earlier]
    parts = [*cached, embed(last)]
    learning = [key for key, rows in parts[-1].items() if rows.requires_grad]
    for part, key in product(cached, learning):
        part[key].requires_grad_()
    own = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
    counts = ranks.gather(len(next(iter(own.values()))))
    whole = {key: concat_over_ranks(rows, counts) for key, rows in own.items()}

    # Every process computes the whole loss, and the gradients of all are added.
    divisor = batch_size * ranks.world_size()
    shares = {name: total / divisor for name, total in objective.losses(network, whole).items()}
    scaler.scale(torch.stack([*shares.values()]).sum()).backward()
    for index, part in zip(earlier, cached, strict=True):
        again = {key: rows for key, rows in embed(index).items() if key in learning}
        torch.autograd.backward([*again.values()], [part[key].grad for key in again])
    return {name: share.detach() for name, share in shares.items()}
