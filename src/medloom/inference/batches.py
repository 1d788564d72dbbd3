"""Batches that become smaller when the device runs out of memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from medloom.core.memory import is_out_of_memory

T = TypeVar("T")
R = TypeVar("R")


@dataclass
class ShrinkingBatches:
    size: int

    def map(
        self, compute: Callable[[Sequence[T]], R], items: Sequence[T]
    ) -> Iterator[tuple[Sequence[T], R]]:
        """Yields each batch of items with its result. A size that failed is not tried again."""
        done = 0
        while batch := items[done : done + self.size]:
            try:
                results = [compute(batch)]
            except RuntimeError as error:
                if len(batch) == 1 or not is_out_of_memory(error):
                    raise
                self.size = len(batch) // 2
            else:
                done += len(batch)
                yield batch, results.pop()  # so that it is not held through the next batch
