"""Moving tensors to a device, and between the processes of a run."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from medloom.core import ranks


def sum_over_ranks(values: Tensor) -> Tensor:
    """Sums a tensor over all ranks. Gradients flow back to each of them."""
    return _SumOverRanks.apply(values) if ranks.world_size() > 1 else values


def concat_over_ranks(rows: Tensor, counts: Sequence[int]) -> Tensor:
    """Concatenates the rows of all ranks, given each one's count. Gradients flow back to each."""
    zeros, rank = [rows.new_zeros(count, *rows.shape[1:]) for count in counts], ranks.rank()
    return sum_over_ranks(torch.cat([*zeros[:rank], rows, *zeros[rank + 1 :]]))


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        with ranks.detecting_lost_processes():
            dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.forward(ctx, gradient)


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copies without blocking, unlike `new_tensor`. MPS must block, or it may read freed memory."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type != "mps")


def to_device_of(values: Any, like: Tensor) -> Tensor:
    return to_device(values, like.device, like.dtype)
