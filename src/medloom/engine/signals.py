"""Turning a request to stop into a chance to save first."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def on_stop_request(react: Callable[[], object]) -> Iterator[None]:
    """Calls `react` at the first Ctrl-C or SIGTERM. A second one acts as it usually does."""
    # Only the main thread may handle signals.
    in_main = threading.current_thread() is threading.main_thread()
    before = {
        number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if in_main
    }

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def handle(*_: object) -> None:
        restore()
        react()

    for number in before:
        signal.signal(number, handle)
    try:
        yield
    finally:
        restore()
