"""Running one function in several joined processes on this machine.

The processes are started with `python -m`, not forked, so this also works from a notebook. Each
holds a pipe from the parent and exits when it closes, so none outlives a `kill -9`.
"""

import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

from medloom.core.errors import RunStopped, UserError
from medloom.engine.signals import on_stop_request

_ERRORS: dict[int, type[Exception]] = {2: UserError, 3: RunStopped}
"""The exit status that carries each kind of error from a process to the parent."""


def launch(work: Callable[[], None], processes: int, device: torch.device) -> None:
    """`work` must be picklable. One process's failure ends them all."""
    if processes == 1:
        return work()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    if os.name == "posix":
        # The processes talk over the loopback interface, which comes first, and no other.
        environment.setdefault("GLOO_SOCKET_IFNAME", min(socket.if_nameindex())[1])
    with tempfile.TemporaryDirectory(prefix="medloom-") as meeting:
        # Only this user can write to the folder, so the pickle is this process's own.
        Path(meeting, "work").write_bytes(pickle.dumps((work, processes, device)))
        children = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, meeting, str(rank)],
                stdin=subprocess.PIPE,
                env=environment,
                start_new_session=True,  # Ctrl-C reaches them once, through the parent
            )
            for rank in range(processes)
        ]
        try:
            with on_stop_request(lambda: _ask_to_stop(children)):
                _wait(children, Path(meeting))
        finally:
            for child in children:
                child.kill()
                child.communicate()


def _ask_to_stop(children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        child.terminate()


def _wait(children: list[subprocess.Popen[bytes]], meeting: Path) -> None:
    while True:
        statuses = [child.poll() for child in children]
        for rank, status in enumerate(statuses):
            # The first process may still be saving when the others have stopped.
            if status in _ERRORS and (rank == 0 or _ERRORS[status] is UserError):
                raise _ERRORS[status]((meeting / f"error-{rank}").read_text(encoding="utf-8"))
        for rank, status in enumerate(statuses):
            if status and status not in _ERRORS:
                raise RunStopped(
                    f"process {rank} ended with status {status}. Run the same command to go on."
                )
        if None not in statuses:
            return
        time.sleep(0.05)


def _exit_with_parent(meeting: Path) -> None:
    # Not `sys.stdin`, whose lock would stop Python from shutting down.
    with suppress(OSError):
        os.read(0, 1)
    shutil.rmtree(meeting, ignore_errors=True)
    os._exit(1)


def _serve(meeting: Path, rank: int) -> None:
    threading.Thread(target=_exit_with_parent, args=[meeting], daemon=True).start()
    work, processes, device = pickle.loads((meeting / "work").read_bytes())
    if device.type == "cuda":
        torch.cuda.set_device((device.index or 0) + rank)
    # Flags and counts go between the hosts, so that no GPU is waited for.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend,
        init_method=f"file://{(meeting / 'store').as_posix()}",
        rank=rank,
        world_size=processes,
    )
    try:
        work()
    except (UserError, RunStopped) as error:
        (meeting / f"error-{rank}").write_text(str(error), encoding="utf-8")
        # At once: tearing the group down would wait for processes that may never come.
        os._exit(next(status for status, kind in _ERRORS.items() if isinstance(error, kind)))
    dist.destroy_process_group()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
