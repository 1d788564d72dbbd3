"""This process's place among those of a command, and the work that they share.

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
    patient_group: Any = None
    """For waits that may outlast a step by far, such as for another process's cases."""
    is_on_own_share: bool = False


_state = _State(Layout())


@contextmanager
def placed(own: Layout, patient_group: Any) -> Iterator[None]:
    _state.layout, _state.patient_group = own, patient_group
    try:
        yield
    finally:
        _state.layout, _state.patient_group = Layout(), None


def layout() -> Layout:
    return _state.layout


def rank() -> int:
    return _state.layout.rank


def world_size() -> int:
    return _state.layout.world_size


def is_first() -> bool:
    """Whether this is the process that writes what there is only one of."""
    return rank() == 0


def is_on_own_share() -> bool:
    return _state.is_on_own_share and world_size() > 1


def speaks() -> bool:
    """What all processes know, the first one says."""
    return is_first() or is_on_own_share()


@contextmanager
def noticing_lost_processes() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise ProcessLost(
            f"process {rank()} lost touch with another, whose own message says why. "
            "Run the same command to go on."
        ) from None


def gather(value: T, patiently: bool = False) -> list[T]:
    """Every process's Python value, in rank order."""
    values = [value] * world_size()
    if world_size() > 1:
        from torch.distributed import all_gather_object

        with noticing_lost_processes():
            all_gather_object(values, value, _state.patient_group if patiently else None)
    return values


def wait_for_all() -> None:
    gather(None, patiently=True)


def on_first(work: Callable[[], R]) -> R:
    """The first process does `work`, and all get its result."""
    [result] = distribute(lambda own: [work() for _ in own], [None])
    return result


def require_same(value: object, message: str) -> None:
    if any(other != value for other in gather(value, patiently=True)):
        raise UserError(message)


def distribute(work: Callable[[Sequence[T]], Iterable[R]], items: Sequence[T]) -> list[R]:
    """A result for each item, in order. Each process does `work` on its own part, even if empty."""
    count, before = world_size(), _state.is_on_own_share
    _state.is_on_own_share = True
    try:
        # Dealt out like cards, since neighbours tend to be alike in cost.
        own = list(work(items[rank() :: count]))
    finally:
        _state.is_on_own_share = before
    parts = gather(own, patiently=True)
    return [parts[place % count][place // count] for place in range(len(items))]
