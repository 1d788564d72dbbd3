"""The cost of a whole command."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import get_context


@dataclass(frozen=True)
class Cost:
    seconds: float
    user_seconds: float
    peak_gb: float
    """It starts at the caller's own peak, so do large work `apart`."""

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s ({self.user_seconds:.0f} s user time), {self.peak_gb:.2f} GB"


def cost_of(*command: object) -> Cost:
    began = time.perf_counter()
    process = subprocess.Popen([*map(str, command)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(process.args)} failed")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(time.perf_counter() - began, usage.ru_utime, peak_bytes / 1e9)


def apart(work: Callable[..., object], *arguments: object) -> None:
    """In a process of its own, since a child's peak memory starts at its parent's."""
    with get_context("spawn").Pool(1) as pool:
        pool.apply(work, arguments)


def timed(*words: object) -> Cost:
    """Of a medloom command."""
    return cost_of(sys.executable, "-m", "medloom", *words)
