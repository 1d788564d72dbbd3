"""This process's place among those of a run, and what they compute together.

Everything here also works in a single process, so callers need no second code path.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
R = TypeVar("R")


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if _joined() else 0


def world_size() -> int:
    return dist.get_world_size() if _joined() else 1


def is_first() -> bool:
    """Whether this is the process that writes files and messages."""
    return rank() == 0


def sum_over_ranks(values: Tensor) -> Tensor:
    """The sum of every process's tensor. Gradients flow back to each of them."""
    return _SumOverRanks.apply(values) if world_size() > 1 else values


def concatenated(rows: Tensor, counts: Sequence[int]) -> Tensor:
    """Every process's rows, of which each has its count. Gradients flow back to their owners."""
    others = [rows.new_zeros(count, *rows.shape[1:]) for count in counts]
    return sum_over_ranks(torch.cat([*others[: rank()], rows, *others[rank() + 1 :]]))


def gather(value: T) -> list[T]:
    """Every process's small Python value, in rank order."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def shared(work: Callable[[Sequence[T]], Iterable[R]], items: Sequence[T]) -> list[R]:
    """A result for each item, in order. Each process does `work` on its own part of them."""
    start, end = (len(items) * place // world_size() for place in (rank(), rank() + 1))
    return [result for part in gather(list(work(items[start:end]))) for result in part]


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.forward(ctx, gradient)
