"""The cost of a whole command."""

import os
import resource
import subprocess
import sys
import time


def peak_bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def timed(*words: object) -> str:
    """Runs a medloom command, and says what it took."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "medloom", *map(str, words)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"medloom {words[0]} failed")
    seconds = time.perf_counter() - began
    return f"{seconds:.0f} s ({usage.ru_utime:.0f} s user time), {peak_bytes(usage) / 1e9:.2f} GB"
