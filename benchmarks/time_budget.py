"""Measures how closely a command keeps to `--minutes`, also if the machine's speed changes."""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from timing import timed

BUSY_LOOP = "import time\nend = time.time() + {}\nwhile time.time() < end: pass"
LOADS = {"steady": None, "slower": (0.4, 0.6), "faster": (0, 0.4)}
"""When other processes compete for the cores, and for how long, as fractions of the budget."""


def compete(seconds: float) -> None:
    command = [sys.executable, "-c", BUSY_LOOP.format(seconds)]
    for process in [subprocess.Popen(command) for _ in os.sched_getaffinity(0)]:
        process.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("data")
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=[*LOADS])
    options = parser.parse_args()
    budget_s = 60 * options.minutes
    for name in options.loads:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["MEDLOOM_CACHE"] = str(Path(folder, "cache"))
            if load := LOADS[name]:
                threading.Timer(load[0] * budget_s, compete, [load[1] * budget_s]).start()
            flags = "--data", options.data, "--minutes", options.minutes
            cost = timed("train", options.recipe, *flags, "--out", Path(folder, "run"))
        error = cost.seconds / budget_s - 1
        print(f"| `{options.recipe}` | {name} | {cost.seconds:.0f} s | {error:+.1%} |", flush=True)
