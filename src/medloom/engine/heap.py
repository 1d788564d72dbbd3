"""Stops glibc from releasing freed memory between steps.

By default, glibc returns a step's activations to the system, and the next step faults them in again
page by page. That took a tenth of a ResNet-18's step time.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_MAX_HEAP_BLOCK_BYTES = 32 * 2**20
"""The upper limit of glibc's dynamic mmap threshold. Larger blocks are always released."""


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, _MAX_HEAP_BLOCK_BYTES)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, 2 * _MAX_HEAP_BLOCK_BYTES)
        libc.malloc_trim(0)
