"""Runs a function in a new process, so that a crash or a hang in CUDA costs only one check."""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpu_check.results import CheckFailed, require
from medloom.engine.hardware import Hardware


@dataclass(eq=False)
class Context:
    """What the checks of one part share."""

    hardware: Hardware
    data: Path | None
    scratch: Path
    log: Path
    deadline: float = 0
    """When the current check must end, by `time.monotonic`."""
    jobs: list["Job"] = field(default_factory=list)

    @property
    def on_gpu(self) -> bool:
        return self.hardware.device.type == "cuda"


class Job:
    def __init__(self, context: Context, name: str, work: Callable[[], Any]) -> None:
        self.context, self.name = context, name
        stem = context.scratch / f"job-{len(context.jobs)}"
        self._output, self._result = stem.with_suffix(".txt"), stem.with_suffix(".pickle")
        self._output.touch()
        # Forking saves the imports, but a library that asks for CUDA on import would break it.
        multiprocessing.set_forkserver_preload(["soak.preloaded"])
        starter: Any = multiprocessing.get_context("spawn" if context.on_gpu else "forkserver")
        self._process = starter.Process(target=_run, args=(work, self._output, self._result))
        self._process.start()
        self._is_closed = False
        context.jobs.append(self)

    def result(self) -> Any:
        self._process.join(max(0, self.context.deadline - time.monotonic()))
        if self._process.is_alive():
            os.kill(self._process.pid, signal.SIGUSR2)  # the log then shows where it was
            self._process.join(1)
            self.close()
            raise CheckFailed(f"{self.name} ran out of time")
        self.close()
        status = self._process.exitcode
        require(status == 0, f"{self.name} ended with status {status}: {self.last_line()}")
        return pickle.loads(self._result.read_bytes())

    def last_line(self) -> str:
        return self._output.read_text(errors="replace").strip().rpartition("\n")[2][:300]

    def close(self) -> None:
        """Ends the process and its data loader workers, and adds its output to the log."""
        if self._is_closed:
            return
        self._is_closed = True
        self._process.kill()
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join(10)
        with self.context.log.open("ab") as log:
            log.write(f"\n## {self.name}\n".encode() + self._output.read_bytes())


def _run(work: Callable[[], Any], output: Path, result: Path) -> None:
    os.setsid()
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    result.write_bytes(pickle.dumps(work()))
