"""Joining this process to the others of its command, on PyTorch's distributed engine."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from medloom.core import ranks
from medloom.core.layout import Layout

PATIENCE = timedelta(days=2)
"""For another process's share of the cases. One that dies is noticed at once."""


@contextmanager
def joined(layout: Layout, device: str) -> Iterator[None]:
    """The group outlives this, for a script's next command: a launcher's store takes only one."""
    atexit.unregister(_leave)
    with ranks.noticing_lost_processes():
        if not dist.is_initialized():
            on_gpus = device != "cpu" and torch.cuda.is_available()
            dist.init_process_group(
                # Flags and counts go between the hosts, so that no GPU is waited for.
                "cpu:gloo,cuda:nccl" if on_gpus else "gloo",
                init_method=layout.address,
                rank=layout.rank,
                world_size=layout.world_size,
            )
        group = _patient_group()
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, min(threads, (os.cpu_count() or 1) // layout.devices)))
    try:
        with ranks.placed(layout, group):
            yield
            ranks.wait_for_all()
    finally:
        torch.set_num_threads(threads)
    # Not after a failure, when it would wait for processes that may never come.
    atexit.register(_leave)


@cache
def _patient_group() -> Any:
    return dist.new_group(backend="gloo", timeout=PATIENCE)


def _leave() -> None:
    _patient_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
