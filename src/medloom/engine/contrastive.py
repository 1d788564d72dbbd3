"""The gradient of a loss that compares every sample with the whole global batch.

Adding up the micro-batches' own losses would give each sample fewer negatives. So all are embedded
first, and then run again with their part of the gradient (Gao et al., 2021, arXiv:2101.06983).
"""

from itertools import product

import torch
from torch import Tensor, nn

from medloom.core import ranks
from medloom.core.collectives import concatenated
from medloom.engine.hardware import Hardware
from medloom.engine.method import Batch, ContrastiveObjective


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
    whole = {key: concatenated(rows, counts) for key, rows in own.items()}

    # Every process computes the whole loss, and the gradients of all are added.
    divisor = batch_size * ranks.world_size()
    shares = {name: total / divisor for name, total in objective.losses(network, whole).items()}
    scaler.scale(torch.stack([*shares.values()]).sum()).backward()
    for index, part in zip(earlier, cached, strict=True):
        again = {key: rows for key, rows in embed(index).items() if key in learning}
        torch.autograd.backward([*again.values()], [part[key].grad for key in again])
    return {name: share.detach() for name, share in shares.items()}
