"""The compute and the memory that a plan may use."""

import math
from dataclasses import dataclass
from typing import Self

import torch

from medloom.core import ranks
from medloom.engine.hardware import Hardware
from medloom.methods.planning.settings import PlannedRunConfig

BF16_SPEED = 1.5
ACCELERATOR_CORES = {"cuda": 300, "mps": 30}
"""An accelerator is taken to be as fast as this many CPU cores. These are estimates."""
DEFAULT_MEMORY_GB = 8


@dataclass(frozen=True)
class Resources:
    """Speeds are nominal, not timed, so that the same command always gives the same plan."""

    core_minutes: float
    """The compute of the whole run, in minutes of one CPU core in fp32. It may be infinite."""
    processes: int
    hardware: Hardware
    given_memory_gb: float | None

    @classmethod
    def of(cls, config: PlannedRunConfig) -> Self:
        if config.device == "auto" or config.precision == "auto":
            hardware = Hardware.choose(config)
        else:
            hardware = Hardware(torch.device(config.device), config.precision)
        core_minutes = config.core_minutes or math.inf
        processes = max(ranks.world_size(), config.devices)  # a dry run starts only one
        if config.minutes:
            threads = torch.get_num_threads() if config.threads == "auto" else config.threads
            cpu = threads / config.devices * (BF16_SPEED if hardware.precision == "bf16" else 1)
            cores = ACCELERATOR_CORES.get(hardware.device.type, cpu)
            core_minutes = config.minutes * cores * processes
        return cls(core_minutes, processes, hardware, config.device_memory_gb)

    def memory_gb(self) -> float:
        """Returns that of the smallest device. Every process must call it."""
        local_gb = self.given_memory_gb or self.hardware.for_this_rank().memory_gb
        return min(ranks.gather(local_gb or DEFAULT_MEMORY_GB))
