"""Reads later cases and writes earlier ones in threads, so that an accelerator need not wait."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from itertools import chain
from typing import TypeVar

from medloom.core.resources import free_memory
from medloom.data.cases import Problem

T = TypeVar("T")
R = TypeVar("R")

BATCHES_AHEAD = 4
WRITES_BEHIND = 4


def read_ahead(
    read: Callable[[T], R], batches: Sequence[Sequence[T]], pool: Executor
) -> Iterator[list[R]]:
    """Yields each batch's results, and prefetches later ones into at most half the free memory."""
    pending: deque[list[Future[R]]] = deque()
    reserve = free_memory() / 2
    for index, batch in enumerate(batches):
        ahead = BATCHES_AHEAD if index and free_memory() > reserve else 0
        for later in batches[index + len(pending) : index + 1 + ahead]:
            pending.append([pool.submit(read, item) for item in later])
        results = [future.result() for future in pending.popleft()]
        if pending and any(isinstance(result, Problem) for result in results):
            # A scan must not fail for lack of the memory that later ones have taken.
            wait([*chain(*pending)])
            pending.clear()
            results = [*pool.map(read, batch)]
        yield results


class WriteQueue(ThreadPoolExecutor):
    """Runs writes in order. Only a few may wait, since each holds a volume."""

    def __init__(self, in_background: bool) -> None:
        super().__init__(max_workers=1)
        self.in_background = in_background
        self._waiting: deque[Future[object]] = deque()

    def put(self, write: Callable[[], R]) -> Future[R]:
        if not self.in_background:
            done: Future[R] = Future()
            done.set_result(write())
            return done
        if len(self._waiting) == WRITES_BEHIND:
            wait([self._waiting.popleft()])
        future = self.submit(write)
        self._waiting.append(future)  # type: ignore[arg-type]
        return future
