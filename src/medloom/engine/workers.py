"""Decides how a data loader's workers are started, and how many the memory allows."""

import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from medloom.core import ranks
from medloom.core.console import warn_once
from medloom.engine.method import Batch

SHARED_MEMORY = Path("/dev/shm")
START_METHOD = "fork" if sys.platform == "linux" else None
"""Any other method imports the user's script again, which fails without a `__main__` guard."""
MAX_LOADED_BYTES = 3e9
"""The steps that a process has loaded may take this much, unless even three take more."""
STEPS_IN_USE = 2
"""The run holds the current step, and the one that is being pinned."""
MARGIN = 2
"""Steps differ in size, with the margins that their augmentation needs."""


def affordable_workers(requested: int, load_step: Callable[[], Sequence[Batch]]) -> tuple[int, int]:
    """Returns the number of workers, and how many steps each of them loads ahead."""
    if not requested:
        return 0, 0
    step_bytes = max(1, sum(tensor.nbytes for batch in load_step() for tensor in batch.values()))
    ahead = max(1, int(MAX_LOADED_BYTES / step_bytes) - STEPS_IN_USE)
    # Workers pass batches through shared memory, and a run hangs if that is full.
    if SHARED_MEMORY.is_dir():
        free = shutil.disk_usage(SHARED_MEMORY).free // ranks.layout().devices
        room = max(0, free // (MARGIN * step_bytes) - STEPS_IN_USE)
        if room < min(requested, ahead):
            warn_once(
                f"{SHARED_MEMORY} has room for only {room} of {requested} data loader workers, "
                "which may slow the run down. With Docker, add --shm-size=8g or --ipc=host."
            )
        ahead = min(ahead, room)
    workers = min(requested, ahead)
    return workers, workers and min(2, ahead // workers)
