"""What to try when an update does not fit in memory."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from medloom.core import ranks
from medloom.core.errors import UserError, counted
from medloom.engine.batches import passes_of
from medloom.engine.method import Update

SIGNS = ("out of memory", "can't allocate memory", "not enough memory")
"""Only CUDA has an error class of its own. These are its words, MPS's, and the CPU's."""


@contextmanager
def advising_on_memory(update: Update, device: torch.device) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not any(sign in str(error) for sign in SIGNS):
            raise
        held, devices = len(passes_of(update.size)[0]), ranks.world_size()
        fewer = devices * (math.ceil(held / devices) // 2)
        key = ".".join(filter(None, [update.name, "micro_batch_size"]))
        remedy = (
            f"Add --set {key}={fewer} to the same command; the batch stays {update.size.whole}."
            if fewer
            else "Add --set recompute=true, or start a run with a smaller crop, image or network."
        )
        raise UserError(
            f"{device} ran out of memory with {counted(held, 'sample')} at a time. {remedy}"
        ) from None
