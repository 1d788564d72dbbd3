"""Measures the time and peak memory of a whole command."""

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
    """It starts at the caller's peak, so use `run_in_subprocess` for memory-heavy set-up."""

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s ({self.user_seconds:.0f} s user time), {self.peak_gb:.2f} GB"


def measure_command(*command: object) -> Cost:
    start = time.perf_counter()
    process = subprocess.Popen([*map(str, command)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(process.args)} failed")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(time.perf_counter() - start, usage.ru_utime, peak_bytes / 1e9)


def run_in_subprocess(function: Callable[..., object], *arguments: object) -> None:
    """Keeps the caller's peak memory low, since a measured child's peak starts at its parent's."""
    with get_context("spawn").Pool(1) as pool:
        pool.apply(function, arguments)


def timed(*arguments: object) -> Cost:
    """Runs a medloom command, and returns its cost."""
    return measure_command(sys.executable, "-m", "medloom", *arguments)
