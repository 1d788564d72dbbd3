"""Moving tensors to a device, and between the processes of a run."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from medloom.core import ranks


def sum_over_ranks(values: Tensor) -> Tensor:
    """The sum of every process's tensor. Gradients flow back to each of them."""
    return _SumOverRanks.apply(values) if ranks.world_size() > 1 else values


def concat_over_ranks(rows: Tensor, counts: Sequence[int]) -> Tensor:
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


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`new_tensor` and a plain `to` would wait. MPS needs that, or it may read freed memory."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type != "mps")


def to_device_of(values: Any, like: Tensor) -> Tensor:
    return to_device(values, like.device, like.dtype)
