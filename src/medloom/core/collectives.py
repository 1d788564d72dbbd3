"""What the processes of a run compute together. A single process gets its own tensor back."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from medloom.core import ranks


def sum_over_ranks(values: Tensor) -> Tensor:
    """The sum of every process's tensor. Gradients flow back to each of them."""
    return _SumOverRanks.apply(values) if ranks.world_size() > 1 else values


def concatenated(rows: Tensor, counts: Sequence[int]) -> Tensor:
    """Every process's rows, of which each has its count. Gradients flow back to their owners."""
    others, own = [rows.new_zeros(count, *rows.shape[1:]) for count in counts], ranks.rank()
    return sum_over_ranks(torch.cat([*others[:own], rows, *others[own + 1 :]]))


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        with ranks.noticing_lost_processes():
            dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.forward(ctx, gradient)
