"""Keeps reading within the free memory. A reader claims what a header says that a scan needs."""

import errno
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from medloom.core import ranks
from medloom.core.errors import UserError
from medloom.core.resources import cores_per_process, free_memory

R = TypeVar("R")

MIN_CLAIM_BYTES = 2**25
"""A smaller claim is granted unchecked, so that small images are read at full speed."""
HEADROOM = 3
"""Threads share the memory as if each needed this multiple of its claims, for its later copies."""
OUT_OF_MEMORY_MESSAGES = (
    *("out of memory", "can't allocate memory", "not enough memory"),  # torch on a GPU and a CPU
    *("std::bad_alloc", "Failed to allocate memory"),  # C++ and ITK
)

_current_pool: ContextVar["ReaderPool | None"] = ContextVar("current_pool", default=None)


class NotEnoughMemory(MemoryError):
    """It is raised before an allocation for which the kernel would kill the process."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return any(text in str(error) for text in OUT_OF_MEMORY_MESSAGES)
    return isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM


@contextmanager
def refusing_lack_of_memory() -> Iterator[None]:
    """Replaces a library's out-of-memory error, where nothing more specific can be advised."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            "the device ran out of memory. Stop other programs that use it, or choose another "
            "with --device, such as cpu."
        ) from None


def claim_memory(size: int) -> None:
    """Refuses `size` bytes that are not free. In a `ReaderPool` it first waits for its turn."""
    if size < MIN_CLAIM_BYTES:
        return
    if pool := _current_pool.get():
        pool.reserve(HEADROOM * size)
    if size > (free := free_memory()):
        raise NotEnoughMemory(
            f"it needs at least {size / 1e9:.2f} GB, and {free / 1e9:.2f} GB is free"
        )


class ReaderPool(ThreadPoolExecutor):
    """Has at most one thread for each usable core, and reads only as many large scans as fit."""

    def __init__(self, max_threads: int) -> None:
        processes = ranks.layout().devices
        super().__init__(min(max_threads, cores_per_process(processes)))
        self._budget = free_memory(processes)
        self._reserved: dict[int, int] = {}
        """The bytes of each thread, in the order of their first claims."""
        self._released = threading.Condition()

    def submit(self, work: Callable[..., R], /, *arguments: Any, **keywords: Any) -> Future[R]:
        def run() -> R:
            _current_pool.set(self)
            try:
                return work(*arguments, **keywords)
            finally:
                with self._released:
                    self._reserved.pop(threading.get_ident(), None)
                    self._released.notify_all()

        return super().submit(run)

    def reserve(self, size: int) -> None:
        """The earliest thread never waits, so that threads cannot wait for each other for ever."""
        thread, reserved = threading.get_ident(), self._reserved
        with self._released:
            self._released.wait_for(
                lambda: (
                    next(iter(reserved), thread) == thread
                    or sum(reserved.values()) + size <= self._budget
                )
            )
            reserved[thread] = reserved.get(thread, 0) + size
