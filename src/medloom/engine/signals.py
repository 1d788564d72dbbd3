"""Turning a request to stop into a chance to save first."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = [own for own in signal.Signals if own.name in ("SIGINT", "SIGTERM", "SIGUSR1")]
"""Ctrl-C, a scheduler's end of a job, and its warning before that, which Windows lacks."""


@contextmanager
def on_stop_request(react: Callable[[], object]) -> Iterator[None]:
    """Calls `react` at each of those signals. A Ctrl-C after the first acts as it usually does.

    The others may come twice unasked: from the scheduler, and passed on by a parent.
    """
    # Only the main thread may handle signals.
    in_main = threading.current_thread() is threading.main_thread()
    before = {own: signal.getsignal(own) or signal.SIG_DFL for own in STOP_SIGNALS if in_main}

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, before[signal.SIGINT])
        react()

    for number in before:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def leave_stopping_to_parent(_worker: int) -> None:
    """A scheduler signals a job's every process, and the step under way still needs its loaders."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
