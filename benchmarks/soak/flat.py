"""Checks that memory and the number of open files stay flat over a long run."""

import time
from pathlib import Path

from soak.jobs import Bench, children_of

EARLY, LATE = 500, 5000
MAX_GROWTH = 0.02


def flat(bench: Bench) -> str:
    lines = []
    for recipe, processes, workers in (("segment-small", 2, 0), ("byol-small", 1, 1)):
        arguments = bench.arguments(
            recipe, steps=2 * LATE, save_every=200, validate_every=200, workers=workers
        )
        job, readings = bench.start(arguments, processes=processes), []
        try:
            for step in (EARLY, LATE + 100):
                job.reach(step)
                pids = [pid for rank in job.ranks for pid in (rank.pid, *children_of(rank.pid))]
                files = sum(map(_fewest_open_files, pids))
                readings.append((sum(map(_megabytes, pids)), files))
        finally:
            job.kill()
        (memory, files), (later_memory, later_files) = readings
        lines.append(
            f"{recipe}, {memory:.0f} to {later_memory:.0f} MB and {files} to {later_files} files"
        )
        assert later_memory < (1 + MAX_GROWTH) * memory, lines
        assert later_files <= files + 10 * workers, lines  # batches in transit count as files
    return f"from step {EARLY} to {LATE + 100}: {'; '.join(lines)}"


def _megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) * 1024 / 1e6


def _fewest_open_files(pid: int) -> int:
    """A step opens and closes files, so the readings are spread over several steps."""
    counts = []
    for _ in range(20):
        counts.append(len([*Path(f"/proc/{pid}/fd").iterdir()]))
        time.sleep(0.02)
    return min(counts)
