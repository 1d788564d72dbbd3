"""Which device computes, and in which precision."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from medloom.core import ranks
from medloom.core.errors import UserError, counted
from medloom.engine.heap import keeping_freed_memory
from medloom.engine.settings import HardwareSettings, Precision

Network = TypeVar("Network", bound=nn.Module)

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: Precision

    @classmethod
    def choose(cls, settings: HardwareSettings, devices: int = 1) -> "Hardware":
        """The first of `devices` devices; an error if this machine lacks any of them."""
        device = torch.device(
            _best_device(devices) if settings.device == "auto" else settings.device
        )
        if device.type != "cpu":
            present = torch.get_device_module(device).device_count()
            if (device.index or 0) + devices > present:
                raise UserError(
                    f"{counted(devices, 'device')} from {device} on cannot be used: PyTorch finds "
                    f"{present} of that kind here. Ask for fewer, or use --device cpu."
                )
        precision = _best_precision(device) if settings.precision == "auto" else settings.precision
        if device.type == "mps" and precision == "fp64":
            raise UserError("MPS has no fp64. Use --device cpu, or --precision fp32.")
        return cls(device, precision)

    def for_this_rank(self) -> "Hardware":
        if self.device.type != "cuda":
            return self
        return Hardware(
            torch.device("cuda", (self.device.index or 0) + ranks.rank()), self.precision
        )

    @property
    def dtype(self) -> torch.dtype:
        """Of the weights. Half precision applies to single operations, under `autocast`."""
        return torch.float64 if self.precision == "fp64" else torch.float32

    def place(self, network: Network) -> Network:
        network.to(self.device, self.dtype)
        if self.device.type != "mps":
            layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
            for weight in network.parameters():
                if weight.ndim in layouts:
                    weight.data = weight.data.contiguous(memory_format=layouts[weight.ndim])
        return network

    def move(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            key: value.to(
                self.device, self.dtype if value.is_floating_point() else None, non_blocking=True
            )
            for key, value in batch.items()
        }

    def autocast(self) -> AbstractContextManager[object]:
        half = _HALF.get(self.precision)
        return torch.autocast(self.device.type, half, enabled=half is not None)

    @contextmanager
    def claimed(self, threads: int) -> Iterator[None]:
        """Sets up this process for training, and afterwards leaves a notebook as it was."""
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        gpus = [self.device] if self.device.type == "cuda" else []
        try:
            with (
                torch.random.fork_rng(gpus),
                torch.cuda.device(gpus[0] if gpus else -1),
                torch.enable_grad(),
                keeping_freed_memory(),
            ):
                yield
        finally:
            torch.set_num_threads(before)


def _best_device(devices: int) -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if devices == 1 and torch.backends.mps.is_available() else "cpu"


def _best_precision(device: torch.device) -> Precision:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # Emulated bf16 is many times slower than fp32.
    has = torch.cpu.get_capabilities()
    return (
        "bf16"
        if device.type == "cpu" and (has.get("avx512_bf16") or has.get("amx_bf16"))
        else "fp32"
    )
