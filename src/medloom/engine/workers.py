"""Decides how a data loader's workers are started, and how many the shared memory allows."""

import shutil
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from medloom.core import ranks
from medloom.core.console import warn
from medloom.engine.method import Batch

SHARED_MEMORY = Path("/dev/shm")
START_METHOD = "fork" if sys.platform == "linux" else None
"""Any other method imports the user's script again, which fails without a `__main__` guard."""
STEPS_PER_WORKER = 2
"""A worker holds this many steps ahead, as by PyTorch's default. The run itself holds two more."""
MARGIN = 2
"""Steps differ in size, with the margins that their augmentation needs."""


def affordable_workers(requested: int, load_step: Callable[[], Sequence[Batch]]) -> int:
    """Workers pass batches through shared memory, and a run hangs if that is full."""
    if not (requested and SHARED_MEMORY.is_dir()):
        return requested
    step_bytes = sum(tensor.nbytes for batch in load_step() for tensor in batch.values())
    free = shutil.disk_usage(SHARED_MEMORY).free
    steps = free // ranks.layout().devices // max(1, MARGIN * step_bytes)
    workers = min(requested, max(0, (steps - 2) // STEPS_PER_WORKER))
    if workers < requested:
        _warn_once(workers, requested)
    return workers


@cache
def _warn_once(workers: int, requested: int) -> None:
    warn(
        f"{SHARED_MEMORY} has room for only {workers} of {requested} data loader workers, which "
        "may slow the run down. With Docker, add --shm-size=8g or --ipc=host."
    )
