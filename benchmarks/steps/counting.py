"""The arithmetic and the memory of a piece of work, and the rate that a device can reach."""

import math
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from medloom.engine.hardware import Hardware


def seconds_of(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return (time.perf_counter() - began) / repeats


def product_rate(hardware: Hardware) -> float:
    """FLOP/s of the fastest of several large matrix products."""
    side, repeats = (2048, 2) if hardware.device.type == "cpu" else (8192, 10)
    half = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(hardware.precision)
    a, b = torch.randn(2, side, side, device=hardware.device, dtype=half or hardware.dtype)
    return 2 * side**3 / min(seconds_of(lambda: a @ b, hardware.device, repeats) for _ in range(5))


def flops_of(work: Callable[[], object]) -> int:
    """Of products and convolutions, less a CPU's fused attention, which PyTorch cannot count."""
    formulas = {torch.ops.aten.convolution_backward: _convolution_backward}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        work()
    return counter.get_total_flops()


def _convolution_backward(output: Any, given: Any, weight: Any, *rest: Any, **_: Any) -> int:
    """Of shapes. PyTorch's formula counts a grouped layer's weight gradient once for each group."""
    is_transposed, wanted = rest[4], rest[7]
    places = output[0] * math.prod((given if is_transposed else output)[2:])
    return 2 * places * math.prod(weight) * sum(wanted[:2])


class PeakMemory(TorchDispatchMode):
    """The most bytes that were held at once in tensors made within it."""

    def __init__(self) -> None:
        super().__init__()
        self.held = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given, made = (
            {own.untyped_storage() for own in tree_leaves(part) if torch.is_tensor(own)}
            for part in ((args, kwargs), result)
        )
        for storage in made - given:
            self._change(storage.nbytes())
            weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)
