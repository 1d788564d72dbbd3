"""Measures the time, FLOPs, memory and utilisation of a function, and a device's peak FLOP/s."""

import json
import math
import time
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from medloom.engine.hardware import Hardware


def time_function(function: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    synchronize()
    return (time.perf_counter() - start) / repeats


def peak_flops_per_s(hardware: Hardware) -> float:
    """Returns the FLOP/s of the fastest of several large matrix products."""
    side, repeats = (2048, 2) if hardware.device.type == "cpu" else (8192, 10)
    half = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(hardware.precision)
    a, b = torch.randn(2, side, side, device=hardware.device, dtype=half or hardware.dtype)
    return (
        2 * side**3 / min(time_function(lambda: a @ b, hardware.device, repeats) for _ in range(5))
    )


def count_flops(function: Callable[[], object]) -> int:
    """Counts matrix products and convolutions. PyTorch cannot count a CPU's fused attention."""
    formulas = {torch.ops.aten.convolution_backward: _convolution_backward}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        function()
    return counter.get_total_flops()


def _convolution_backward(output: Any, inputs: Any, weight: Any, *rest: Any, **_: Any) -> int:
    """Takes shapes. PyTorch's formula counts a grouped layer's weight gradient once per group."""
    is_transposed, output_mask = rest[4], rest[7]
    positions = output[0] * math.prod((inputs if is_transposed else output)[2:])
    return 2 * positions * math.prod(weight) * sum(output_mask[:2])


def covered_length(intervals: Iterable[tuple[float, float]]) -> float:
    """Returns the length of the union of intervals, each given by its start and its length."""
    total, reached = 0.0, -math.inf
    for start, length in sorted(intervals):
        total += max(0, start + length - max(start, reached))
        reached = max(reached, start + length)
    return total


class Utilisation:
    """Measures the fraction of the time in which a kernel runs, or on a CPU an operator."""

    def start(self, device: torch.device) -> None:
        # A GPU's trace leaves out the host's operators, since recording them slows the launches.
        activity, self._category = {
            "cuda": (ProfilerActivity.CUDA, "kernel"),
            "cpu": (ProfilerActivity.CPU, "cpu_op"),
        }[device.type]
        self._synchronize = torch.get_device_module(device).synchronize
        self._synchronize()
        self._profiler = profile(activities=[activity])
        self._profiler.start()
        self._started = time.perf_counter()

    def stop(self) -> tuple[float, float | None]:
        """Returns the seconds and the fraction, which is None if the profiler saw nothing."""
        self._synchronize()
        seconds = time.perf_counter() - self._started
        self._profiler.stop()
        with TemporaryDirectory() as folder:
            self._profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
            events = json.loads(path.read_text(errors="replace"), strict=False)["traceEvents"]
        busy_us = covered_length(
            (event["ts"], event["dur"]) for event in events if event.get("cat") == self._category
        )
        return seconds, busy_us / 1e6 / seconds or None


class PeakMemory(TorchDispatchMode):
    """Records the peak size in bytes of the tensors that are allocated within it."""

    def __init__(self) -> None:
        super().__init__()
        self.allocated = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        inputs, outputs = (
            {leaf.untyped_storage() for leaf in tree_leaves(part) if torch.is_tensor(leaf)}
            for part in ((args, kwargs), result)
        )
        for storage in outputs - inputs:
            self._change(storage.nbytes())
            weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size: int) -> None:
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
