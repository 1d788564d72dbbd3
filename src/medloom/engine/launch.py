"""Runs one function in all processes of a command, and handles the signals that stop them.

Without a launcher, the processes are started with `python -m`, not forked, so this also works from
a notebook. Each exits when its pipe from the parent closes, so none outlives a `kill -9`.
"""

import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from medloom.core import ranks
from medloom.core.errors import ProcessLost, RunStopped, UserError
from medloom.core.memory import refusing_lack_of_memory
from medloom.core.ranks import INDEPENDENT_HINT, Layout, launcher_layout, layouts_for

R = TypeVar("R")
Children = Sequence[subprocess.Popen[bytes]]

GRACE_S = 3
"""The time that the other processes get to report and clean up after one has failed."""


def launch(work: Callable[[], R], layouts: Sequence[Layout], device: str) -> R:
    """Runs `work` on every rank; one failure ends all. `work` and its result must be picklable."""
    if len(layouts) > 1:
        return _run_in_children(work, layouts, device)
    work = refusing_lack_of_memory()(work)
    if layouts[0].world_size == 1:
        return work()
    from medloom.engine.joining import process_group

    with process_group(layouts[0], device):
        return work()


def _run_in_children(work: Callable[[], R], layouts: Sequence[Layout], device: str) -> R:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    if os.name == "posix" and layouts[0].nodes == 1:
        # The processes communicate only over the loopback interface, which has the lowest index.
        environment.setdefault("GLOO_SOCKET_IFNAME", min(socket.if_nameindex())[1])
    with tempfile.TemporaryDirectory(prefix="medloom-") as name:
        exchange_dir = Path(name)
        address = layouts[0].address or f"file://{(exchange_dir / 'store').as_posix()}"
        layouts = [replace(layout, address=address) for layout in layouts]
        # Only this user can write to the folder, so the pickles in it can be trusted.
        (exchange_dir / "work").write_bytes(pickle.dumps((work, layouts, device)))
        children = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, exchange_dir, str(layout.local_rank)],
                stdin=subprocess.PIPE,
                env=environment,
                start_new_session=True,  # Ctrl-C reaches them once, through the parent
            )
            for layout in layouts
        ]
        try:
            with on_stop_request(lambda: [*map(subprocess.Popen.terminate, children)]):
                statuses = _wait(children)
        finally:
            for child in children:
                child.kill()
                child.communicate()
        ended = zip(layouts, statuses, strict=True)
        errors = [_child_error(exchange_dir, layout, status) for layout, status in ended if status]
        if errors:
            raise min(errors, key=lambda error: isinstance(error, ProcessLost))
        return pickle.loads((exchange_dir / "outcome-0").read_bytes())


def _wait(children: Children) -> list[int | None]:
    deadline = float("inf")
    while None in (statuses := [child.poll() for child in children]):
        if any(statuses):
            deadline = min(deadline, time.monotonic() + GRACE_S)
        if time.monotonic() > deadline:
            break
        time.sleep(0.02)
    return statuses


def _child_error(exchange_dir: Path, layout: Layout, status: int) -> Exception:
    with suppress(OSError, EOFError, pickle.UnpicklingError):
        error = pickle.loads((exchange_dir / f"outcome-{layout.local_rank}").read_bytes())
        if isinstance(error, Exception):
            return error
    how = f"with status {status}" if status > 0 else f"by a signal ({signal.strsignal(-status)})"
    return RunStopped(f"process {layout.rank} ended {how}. Run the same command to resume.")


def _exit_with_parent(exchange_dir: Path) -> None:
    # Reading `sys.stdin` would hold its lock, which stops Python from shutting down.
    with suppress(OSError):
        os.read(0, 1)
    shutil.rmtree(exchange_dir, ignore_errors=True)
    os._exit(1)


def _child_main(exchange_dir: Path, local_rank: int) -> None:
    threading.Thread(target=_exit_with_parent, args=[exchange_dir], daemon=True).start()
    work, layouts, device = pickle.loads((exchange_dir / "work").read_bytes())
    layout, status = layouts[local_rank], 1
    outcome: Any
    try:
        outcome, status = launch(work, [layout], device), 0
    except (UserError, RunStopped, OSError) as error:
        outcome = error
    except Exception as error:
        traceback.print_exc()
        outcome = RunStopped(f"process {layout.rank} failed with {error!r}")
    (exchange_dir / f"outcome-{local_rank}").write_bytes(pickle.dumps(outcome))
    # Exit immediately: after a failure, destroying the group would wait for the other ranks.
    os._exit(status)


STOP_SIGNALS = [sig for sig in signal.Signals if sig.name in ("SIGINT", "SIGTERM", "SIGUSR1")]
"""Ctrl-C, a scheduler's termination signal, and its advance warning, which Windows lacks."""


@contextmanager
def on_stop_request(callback: Callable[[], object]) -> Iterator[None]:
    """Calls `callback` on each stop signal. After the first, Ctrl-C has its usual effect again.

    The other signals may arrive twice: once from the scheduler, and once forwarded by the parent.
    """
    # Only the main thread may handle signals.
    in_main = threading.current_thread() is threading.main_thread()
    previous = {
        number: signal.getsignal(number) or signal.SIG_DFL for number in STOP_SIGNALS if in_main
    }

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, previous[signal.SIGINT])
        callback()

    for number in previous:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def ignore_stop_signals(_worker: int) -> None:
    """Keeps a loader worker alive for the current step when a scheduler signals every process."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


P = ParamSpec("P")


def on_all_devices(command: Callable[P, R]) -> Callable[P, R]:
    """Decorates a command so that it runs on the `devices` and `nodes` that it is given."""

    @wraps(command)
    def launched(*args: P.args, **kwargs: P.kwargs) -> R:
        options: dict[str, Any] = kwargs
        if ranks.world_size() == 1:
            layouts = layouts_for(options.get("devices"), options.get("nodes"))
            if layouts[0].world_size > 1:
                work = partial(launched, *args, **kwargs)
                return launch(work, layouts, options.get("device", "auto"))
        require_same_call(args, kwargs)
        with refusing_lack_of_memory():
            return command(*args, **kwargs)

    return launched


def require_same_call(*arguments: object) -> None:
    ranks.require_same(
        repr(arguments),
        f"the launcher's processes were given different commands. {INDEPENDENT_HINT}",
    )


def refuse_launcher(command: str) -> None:
    if (count := launcher_layout().world_size) > 1:
        raise UserError(f"{command} was started in {count} processes at once. Start it in one.")


if __name__ == "__main__":
    ranks.defer_full_garbage_collection()
    _child_main(Path(sys.argv[1]), int(sys.argv[2]))
