"""Running one function in all processes of a command.

Those that no launcher has started are started with `python -m`, not forked, so this also works
from a notebook. Each holds a pipe from the parent and exits when it closes, so none outlives a
`kill -9`.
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
from medloom.core.layout import ALONE_HINT, Layout, launcher_layout, layouts_for

R = TypeVar("R")
Children = Sequence[subprocess.Popen[bytes]]

GRACE_S = 3
"""After one process has failed, for the others to say their last and tidy up."""


def launch(work: Callable[[], R], layouts: Sequence[Layout], device: str) -> R:
    """`work` and its result must be picklable. One process's failure ends them all."""
    if len(layouts) > 1:
        return _in_children(work, layouts, device)
    if layouts[0].world_size == 1:
        return work()
    from medloom.engine.joining import joined

    with joined(layouts[0], device):
        return work()


def _in_children(work: Callable[[], R], layouts: Sequence[Layout], device: str) -> R:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    if os.name == "posix" and layouts[0].nodes == 1:
        # The processes talk over the loopback interface, which comes first, and no other.
        environment.setdefault("GLOO_SOCKET_IFNAME", min(socket.if_nameindex())[1])
    with tempfile.TemporaryDirectory(prefix="medloom-") as name:
        meeting = Path(name)
        address = layouts[0].address or f"file://{(meeting / 'store').as_posix()}"
        layouts = [replace(own, address=address) for own in layouts]
        # Only this user can write to the folder, so the pickles are these processes' own.
        (meeting / "work").write_bytes(pickle.dumps((work, layouts, device)))
        children = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, meeting, str(own.local_rank)],
                stdin=subprocess.PIPE,
                env=environment,
                start_new_session=True,  # Ctrl-C reaches them once, through the parent
            )
            for own in layouts
        ]
        try:
            with on_stop_request(lambda: [*map(subprocess.Popen.terminate, children)]):
                statuses = _wait(children)
        finally:
            for child in children:
                child.kill()
                child.communicate()
        ended = zip(layouts, statuses, strict=True)
        if errors := [_error_of(meeting, own, status) for own, status in ended if status]:
            raise min(errors, key=lambda error: isinstance(error, ProcessLost))
        return pickle.loads((meeting / "outcome-0").read_bytes())


def _wait(children: Children) -> list[int | None]:
    deadline = float("inf")
    while None in (statuses := [child.poll() for child in children]):
        if any(statuses):
            deadline = min(deadline, time.monotonic() + GRACE_S)
        if time.monotonic() > deadline:
            break
        time.sleep(0.02)
    return statuses


def _error_of(meeting: Path, layout: Layout, status: int) -> Exception:
    with suppress(OSError, EOFError, pickle.UnpicklingError):
        error = pickle.loads((meeting / f"outcome-{layout.local_rank}").read_bytes())
        if isinstance(error, Exception):
            return error
    how = f"with status {status}" if status > 0 else f"by a signal ({signal.strsignal(-status)})"
    return RunStopped(f"process {layout.rank} ended {how}. Run the same command to go on.")


def _exit_with_parent(meeting: Path) -> None:
    # Not `sys.stdin`, whose lock would stop Python from shutting down.
    with suppress(OSError):
        os.read(0, 1)
    shutil.rmtree(meeting, ignore_errors=True)
    os._exit(1)


def _serve(meeting: Path, local_rank: int) -> None:
    threading.Thread(target=_exit_with_parent, args=[meeting], daemon=True).start()
    work, layouts, device = pickle.loads((meeting / "work").read_bytes())
    layout, status = layouts[local_rank], 1
    outcome: Any
    try:
        outcome, status = launch(work, [layout], device), 0
    except (UserError, RunStopped, OSError) as error:
        outcome = error
    except Exception as error:
        traceback.print_exc()
        outcome = RunStopped(f"process {layout.rank} failed with {error!r}")
    (meeting / f"outcome-{local_rank}").write_bytes(pickle.dumps(outcome))
    # At once: after a failure, tearing the group down would wait for the others.
    os._exit(status)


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


P = ParamSpec("P")


def on_all_devices(command: Callable[P, R]) -> Callable[P, R]:
    """Acts on the command's `devices` and `nodes`."""

    @wraps(command)
    def launched(*args: P.args, **kwargs: P.kwargs) -> R:
        given: dict[str, Any] = kwargs
        if ranks.world_size() == 1:
            layouts = layouts_for(given.get("devices"), given.get("nodes"))
            if layouts[0].world_size > 1:
                return launch(
                    partial(launched, *args, **kwargs), layouts, given.get("device", "auto")
                )
        require_same_call(args, kwargs)
        return command(*args, **kwargs)

    return launched


def require_same_call(*arguments: object) -> None:
    ranks.require_same(
        repr(arguments), f"the launcher's processes were given different commands. {ALONE_HINT}"
    )


def refuse_launcher(command: str) -> None:
    if (count := launcher_layout().world_size) > 1:
        raise UserError(f"{command} was started in {count} processes at once. Start it in one.")


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
