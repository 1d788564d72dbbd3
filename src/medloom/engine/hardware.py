"""Selects the device and the precision, including mixed precision."""

import os
from collections.abc import Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from medloom.core import ranks
from medloom.core.autocast import autocast
from medloom.core.console import warn_once
from medloom.core.errors import UserError, counted
from medloom.core.tensors import to_device
from medloom.engine.heap import keeping_freed_memory
from medloom.engine.settings import HardwareSettings, Precision

Network = TypeVar("Network", bound=nn.Module)

_HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: Precision

    @classmethod
    def choose(cls, settings: HardwareSettings) -> "Hardware":
        """Returns the hardware of local rank 0. Raises an error if any rank would lack a device."""
        layout = ranks.layout()
        device = torch.device(
            _best_device(layout.world_size) if settings.device == "auto" else settings.device
        )
        if device.type != "cpu":
            devices = 1 if _has_own_gpu() else layout.devices
            available = torch.get_device_module(device).device_count()
            if (device.index or 0) + devices > available:
                raise UserError(
                    f"{counted(devices, 'device')} starting at {device} cannot be used: PyTorch "
                    f"finds {available} of that type. Request fewer, or use --device cpu."
                )
        precision = _best_precision(device) if settings.precision == "auto" else settings.precision
        if device.type == "mps" and precision == "fp64":
            raise UserError("MPS has no fp64. Use --device cpu, or --precision fp32.")
        if device.type == "cuda" and precision == "bf16" and _best_precision(device) != "bf16":
            warn_once(
                "this GPU has no bf16, which it emulates slowly. A resumed run keeps its "
                "precision; for a new run, use --precision fp16."
            )
        return cls(device, precision)

    def for_this_rank(self) -> "Hardware":
        if self.device.type != "cuda":
            return self
        index = (self.device.index or 0) + (0 if _has_own_gpu() else ranks.layout().local_rank)
        return Hardware(torch.device("cuda", index), self.precision)

    @property
    def dtype(self) -> torch.dtype:
        """The parameters' dtype. Mixed precision casts single operations, under `autocast`."""
        return torch.float64 if self.precision == "fp64" else torch.float32

    @property
    def memory_gb(self) -> float | None:
        """The memory of a CUDA device. Any other device shares that of the machine."""
        if self.device.type != "cuda":
            return None
        return torch.cuda.get_device_properties(self.device).total_memory / 1e9

    def place(self, network: Network) -> Network:
        network.to(self.device, self.dtype)
        if self.device.type != "mps":
            layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
            for weight in network.parameters():
                if weight.ndim in layouts:
                    weight.data = weight.data.contiguous(memory_format=layouts[weight.ndim])
        return network

    @property
    def metrics_read_interval(self) -> int:
        """The number of steps whose metrics are read at once. Each read stalls an accelerator."""
        return 1 if self.device.type == "cpu" else 10

    def move(self, batch: dict[str, Tensor], on_host: Container[str] = ()) -> dict[str, Tensor]:
        def moved(key: str, value: Tensor) -> Tensor:
            dtype = self.dtype if value.is_floating_point() else None
            return to_device(value, value.device if key in on_host else self.device, dtype)

        if self.device.type != "cuda":
            return {key: moved(key, value) for key, value in batch.items()}
        # On a separate stream, the copy overlaps with the previous step.
        compute_stream = torch.cuda.current_stream(self.device)
        copy_stream = _copy_stream(self.device)
        with torch.cuda.stream(copy_stream):
            batch = {key: moved(key, value) for key, value in batch.items()}
        compute_stream.wait_stream(copy_stream)
        for value in batch.values():
            if value.is_cuda:
                value.record_stream(compute_stream)
        return batch

    def autocast(self) -> AbstractContextManager[object]:
        return autocast(self.device, _HALF_DTYPES.get(self.precision))

    def backward(self, outputs: Sequence[Tensor], gradients: Any = None) -> None:
        if self.device.type != "meta":
            return torch.autograd.backward(outputs, gradients)
        # Gradient checkpointing restores PyTorch's autocast, but not its imitation on `meta`.
        # That stays active in a backward pass only if the pass starts from edges, not tensors.
        edges = [*map(torch.autograd.graph.get_gradient_edge, outputs)]
        gradients = gradients or [*map(torch.ones_like, outputs)]
        with self.autocast():
            torch.autograd.backward(edges, gradients)

    @contextmanager
    def configured(self, threads: int, tf32: bool) -> Iterator[None]:
        """Configures this process for training, then restores its state for a notebook's sake."""
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        gpus = [self.device] if self.device.type == "cuda" else []
        try:
            with (
                torch.random.fork_rng(gpus),
                torch.cuda.device(gpus[0] if gpus else -1),
                torch.enable_grad(),
                keeping_freed_memory(),
                # What mixed precision leaves in float32 needs full precision, so TF32 is off there.
                _cuda_kernels(tf32 and self.precision == "fp32"),
            ):
                yield
        finally:
            torch.set_num_threads(before)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _cuda_kernels(tf32: bool) -> Iterator[None]:
    """Sets TF32, and enables cuDNN's autotuner, which pays off because a run's shapes repeat."""
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    before = cudnn.benchmark, cudnn.conv.fp32_precision, matmul.fp32_precision
    cudnn.benchmark = True
    cudnn.conv.fp32_precision = matmul.fp32_precision = "tf32" if tf32 else "ieee"
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.conv.fp32_precision, matmul.fp32_precision = before


def _has_own_gpu() -> bool:
    """SLURM's options do not tell whether it binds each task to a GPU, but the visible ones do."""
    return ranks.layout().may_have_own_gpu and torch.cuda.device_count() == 1


def _best_device(devices: int) -> str:
    if torch.cuda.is_available():
        return "cuda"
    if NVIDIA_DRIVER.exists() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        warn_once(
            f"this machine has an NVIDIA driver, but this PyTorch, built {build}, finds no GPU, "
            "so the CPU is used. CUDA 13 needs driver 580, and excludes the V100. For an older "
            "driver or GPU, run: pip install --force-reinstall torch torchvision --index-url "
            "https://download.pytorch.org/whl/cu126"
        )
    return "mps" if devices == 1 and torch.backends.mps.is_available() else "cpu"


def _best_precision(device: torch.device) -> Precision:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # Emulated bf16 is many times slower than fp32.
    capabilities = torch.cpu.get_capabilities()
    has_bf16 = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return "bf16" if device.type == "cpu" and has_bf16 else "fp32"
