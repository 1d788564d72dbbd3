"""The cost of a whole command."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Cost:
    seconds: float
    user_seconds: float
    peak_gb: float
    """It starts at the caller's own peak, so call from a small process."""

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


def timed(*words: object) -> Cost:
    """Of a medloom command."""
    return cost_of(sys.executable, "-m", "medloom", *words)
