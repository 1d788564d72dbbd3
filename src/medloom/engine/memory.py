"""Measures a training step's memory without computing it, on PyTorch's `meta` device.

It counts tensors. A GPU also holds the CUDA context, cuDNN's workspace and the allocator's gaps.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from medloom.engine.optimizers import is_muon_kernel
from medloom.engine.settings import OptimizerSettings

META = torch.device("meta")
OVERHEAD_GB = 1
USABLE_FRACTION = 0.85


def usable_gb(device_memory_gb: float) -> float:
    """Returns how much of a device's memory the tensors of a step may take."""
    return max(USABLE_FRACTION * device_memory_gb - OVERHEAD_GB, device_memory_gb / 2)


def step_memory_gb(
    network: nn.Module, optimizer: OptimizerSettings, backward: Callable[[], object]
) -> float:
    """`backward` runs a step's forward and backward passes of `network`, which is on `META`."""
    weights = [*network.parameters(), *network.buffers()]
    with _Allocations(weights) as allocations:
        backward()
    state = sum(
        weight.nbytes * _moments(weight, optimizer) for weight in weights if weight.requires_grad
    )
    network.zero_grad()
    return (allocations.peak + state) / 1e9


def _moments(weight: torch.Tensor, optimizer: OptimizerSettings) -> int:
    if optimizer.name == "sgd":
        return int(optimizer.momentum > 0)
    return 1 if optimizer.name == "muon" and is_muon_kernel(weight) else 2


class _Allocations(TorchDispatchMode):
    """Follows the bytes of all meta tensors that are alive."""

    def __init__(self, existing: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.current = self.peak = 0
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._count(existing)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._count(result)
        return result

    def _count(self, tensors: object) -> None:
        for tensor in tree_leaves(tensors):
            is_meta = isinstance(tensor, torch.Tensor) and tensor.is_meta
            if is_meta and (storage := tensor.untyped_storage()) not in self._storages:
                self._storages.add(storage)
                self.current += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.current)

    def _release(self, size: int) -> None:
        self.current -= size
