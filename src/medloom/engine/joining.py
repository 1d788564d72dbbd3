"""Initialises the `torch.distributed` process group of a command."""

import atexit
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from medloom.core import ranks
from medloom.core.ranks import Layout
from medloom.core.resources import cores_per_process

LONG_TIMEOUT = timedelta(days=2)
"""The timeout for another rank to finish its cases. A rank that dies is detected immediately."""


@contextmanager
def process_group(layout: Layout, device: str) -> Iterator[None]:
    """Joins the process group.

    The group is kept for a script's next command, because a launcher's store accepts only one.
    """
    atexit.unregister(_destroy_group)
    with ranks.detecting_lost_processes():
        if not dist.is_initialized():
            on_gpus = device != "cpu" and torch.cuda.is_available()
            dist.init_process_group(
                # Flags and counts are exchanged as CPU tensors, so that no GPU has to synchronise.
                "cpu:gloo,cuda:nccl" if on_gpus else "gloo",
                init_method=layout.address,
                rank=layout.rank,
                world_size=layout.world_size,
            )
        group = _long_timeout_group()
    threads = torch.get_num_threads()
    torch.set_num_threads(min(threads, cores_per_process(layout.devices)))
    try:
        with ranks.using_layout(layout, group):
            yield
            ranks.wait_for_all()
    finally:
        torch.set_num_threads(threads)
    # This is skipped after a failure, when it would wait for ranks that may never arrive.
    atexit.register(_destroy_group)


@cache
def _long_timeout_group() -> Any:
    return dist.new_group(backend="gloo", timeout=LONG_TIMEOUT)


def _destroy_group() -> None:
    _long_timeout_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
