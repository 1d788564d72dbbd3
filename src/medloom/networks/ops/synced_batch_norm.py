"""Synchronises any 2D network's batch norms across ranks, also under gradient checkpointing.

timm has separate batch norm classes, fused with activations. All of them call `F.batch_norm`, so
that call is intercepted and the layers keep their classes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from medloom.core import ranks
from medloom.networks.ops.checkpointing import is_recomputation
from medloom.networks.ops.norms import synced_batch_norm


def batch_norms(network: nn.Module) -> list[nn.BatchNorm1d | nn.BatchNorm2d]:
    return [part for part in network.modules() if isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d)]


def sync_batch_norms(network: nn.Module) -> None:
    for norm in batch_norms(network):
        norm.forward = partial(_forward, norm)  # type: ignore[method-assign]


def _forward(norm: nn.Module, x: Tensor) -> Tensor:
    with _InterceptBatchNorm():
        return type(norm).forward(norm, x)


class _InterceptBatchNorm(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return (_batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    if is_recomputation():
        momentum = 0.0
    if not training or ranks.world_size() == 1:
        return F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
    volumes = x.view(*x.shape[:2], *[1] * (5 - x.ndim), *x.shape[2:])
    running = running_mean, running_var
    return synced_batch_norm(volumes, *running, weight, bias, momentum, eps).view(x.shape)
