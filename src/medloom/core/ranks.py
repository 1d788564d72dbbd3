"""The rank of this process, and helpers that split work across processes.

Everything here also works in a single process, without torch, so callers need no second code path.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from medloom.core.errors import ProcessLost, UserError
from medloom.core.layout import Layout

T = TypeVar("T")
R = TypeVar("R")


@dataclass
class _State:
    layout: Layout
    long_timeout_group: Any = None
    """A process group with a long timeout, for waits such as for another rank's cases."""
    is_in_shard: bool = False


_state = _State(Layout())


@contextmanager
def placed(process_layout: Layout, long_timeout_group: Any) -> Iterator[None]:
    _state.layout, _state.long_timeout_group = process_layout, long_timeout_group
    try:
        yield
    finally:
        _state.layout, _state.long_timeout_group = Layout(), None


def layout() -> Layout:
    return _state.layout


def rank() -> int:
    return _state.layout.rank


def world_size() -> int:
    return _state.layout.world_size


def is_first() -> bool:
    """Returns whether this is rank 0, which writes the outputs that all ranks have in common."""
    return rank() == 0


def is_in_shard() -> bool:
    return _state.is_in_shard and world_size() > 1


def should_print() -> bool:
    """Rank 0 prints what all ranks know. Within `distribute`, each rank prints for its shard."""
    return is_first() or is_in_shard()


@contextmanager
def detecting_lost_processes() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise ProcessLost(
            f"process {rank()} lost contact with another process, whose message gives the cause.  "
            "Run the same command to resume."
        ) from None


def gather(value: T, long_timeout: bool = False) -> list[T]:
    """Returns every rank's Python value, in rank order."""
    values = [value] * world_size()
    if world_size() > 1:
        from torch.distributed import all_gather_object

        with detecting_lost_processes():
            all_gather_object(values, value, _state.long_timeout_group if long_timeout else None)
    return values


def wait_for_all() -> None:
    gather(None, long_timeout=True)


def on_first(work: Callable[[], R]) -> R:
    """Runs `work` on rank 0 and returns its result on every rank."""
    [result] = distribute(lambda shard: [work() for _ in shard], [None])
    return result


def require_same(value: object, message: str) -> None:
    if any(other != value for other in gather(value, long_timeout=True)):
        raise UserError(message)


def distribute(work: Callable[[Sequence[T]], Iterable[R]], items: Sequence[T]) -> list[R]:
    """Returns each item's result, in order. Every rank runs `work` on its shard, even if empty."""
    count, was_in_shard = world_size(), _state.is_in_shard
    _state.is_in_shard = True
    try:
        # Items are assigned round-robin, because neighbouring items tend to be similar in cost.
        results = list(work(items[rank() :: count]))
    finally:
        _state.is_in_shard = was_in_shard
    shards = gather(results, long_timeout=True)
    return [shards[index % count][index // count] for index in range(len(items))]
