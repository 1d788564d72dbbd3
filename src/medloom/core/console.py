"""Progress bars and warnings. They are written to stderr, so that stdout holds only results."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from itertools import islice
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from medloom.core import ranks
from medloom.core.errors import listing
from medloom.core.memory import ReaderPool

T = TypeVar("T")
R = TypeVar("R")

LOG_LINE_EVERY_S = 15

_score_warnings: ContextVar[list[str]] = ContextVar("score_warnings")
_is_muted = ContextVar("is_muted", default=False)
_score_label: ContextVar[str] = ContextVar("score_label")


def is_notebook() -> bool:
    return Console().is_jupyter


def note(message: str) -> None:
    if ranks.should_print() and not _is_muted.get():
        print(message, file=sys.stderr, flush=True)


@contextmanager
def muted() -> Iterator[None]:
    """Suppresses notes and warnings, for repeated work that has printed them once already."""
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)


def warn(message: str) -> None:
    note(f"warning: {message}")


warn_once = cache(warn)


def warn_about_scores(message: str, details: Sequence[str] = ()) -> None:
    """Prints a warning that also goes wherever the scores go: JSON, reports and the model card.

    A model card may be shared, so paths and patients belong in `details`, which are only printed.
    """
    message = f"{label}, {message}" if (label := _score_label.get("")) else message
    if message not in (collected := _score_warnings.get([])):
        collected.append(message)
        warn(f"{message}\n{listing(details)}" if details else message)


@contextmanager
def collecting_score_warnings() -> Iterator[list[str]]:
    """Yields a list that receives each message of `warn_about_scores` once."""
    token = _score_warnings.set(collected := list[str]())
    try:
        yield collected
    finally:
        _score_warnings.reset(token)


@contextmanager
def labelling_score_warnings(label: str) -> Iterator[None]:
    """Prefixes each score warning with the label, for scores other than the main ones."""
    token = _score_label.set(label)
    try:
        yield
    finally:
        _score_label.reset(token)


@contextmanager
def progress(
    title: str, total: int, done: int = 0, shown: bool = True
) -> Iterator[Callable[..., None]]:
    """Yields a function to call after each unit of work, with a short status and any new total.

    A terminal shows a bar with the time left; a notebook or a log file gets an occasional line.
    """
    console, shown = Console(stderr=True), shown and ranks.is_first()
    if ranks.is_in_shard():
        title += f" (the first of {ranks.world_size()} processes)"
    live = console.is_terminal and not console.is_jupyter  # a bar there would need ipywidgets
    bar = Progress(
        TextColumn(title),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("left  {task.fields[status]}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not (live and shown and done < total),
    )
    task = bar.add_task(title, total=total, completed=done, status="")
    started = last_line = time.monotonic()
    count = done

    def advance(status: str, total: int = total) -> None:
        nonlocal count, last_line
        count += 1
        bar.update(task, total=total, completed=count, status=status)
        now = time.monotonic()
        if shown and not live and now - last_line > LOG_LINE_EVERY_S:
            left = timedelta(seconds=round((now - started) / (count - done) * (total - count)))
            note(f"{title} {count}/{total}, {left} left  {status}".rstrip())
            last_line = now

    with bar:
        yield advance


def map_distributed(title: str, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Maps `work` over the items, split across processes, in order and with a progress bar."""

    def map_shard(shard: Sequence[T]) -> Iterator[R]:
        with progress(title, len(shard)) as advance:
            for item in shard:
                yield work(item)
                advance("")

    return ranks.distribute(map_shard, items)


def map_in_threads(title: str, work: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Maps `work` over the items in at most `threads` threads, in order and with a progress bar."""
    results = []
    with ReaderPool(threads) as pool, progress(title, len(items)) as advance:
        # Submit only a few at a time: each pending item takes a kilobyte or two and delays Ctrl-C.
        upcoming = (pool.submit(work, item) for item in items)
        pending = deque(islice(upcoming, 8 * threads))
        while pending:
            results.append(pending.popleft().result())
            pending.extend(islice(upcoming, 1))
            advance("")
    return results
