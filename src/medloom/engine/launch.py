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
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from medloom.core.errors import ProcessLost, RunStopped, UserError
from medloom.core.layout import Layout
from medloom.engine.signals import on_stop_request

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


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
