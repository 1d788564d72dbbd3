"""Starts real `medloom train` processes on tiny data, and checks the runs that they write."""

import multiprocessing
import os
import socket
import sys
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

from medloom import cli

from support import phantoms, pictures, reports, terms
from support.commands import metrics_of, model_bytes, steps_logged

TIMEOUT_S = 120
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["__main__", "soak.preloaded"])


class Unavailable(Exception):
    """This machine lacks what a trial needs."""


def wait_until(condition: Callable[[], object], what: str, timeout_s: float = TIMEOUT_S) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.005)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def children_of(pid: int) -> list[int]:
    files = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in files for child in path.read_text().split()]


def assert_identical(run: Path, reference: Path) -> None:
    """Asserts that `run` is identical to the uninterrupted run `reference`."""
    assert model_bytes(run) == model_bytes(reference), f"{run} has different weights"
    assert metrics_of(run) == metrics_of(reference), f"{run} has different metrics"
    assert [line["step"] for line in metrics_of(run)] == [*range(1, steps_logged(reference) + 1)]
    assert not [*run.rglob(".partial-*")]


def _command(arguments: list[str], environment: dict[str, str], log: Path) -> None:
    multiprocessing.set_start_method("fork", force=True)  # for the data loader, as in any run
    os.environ |= environment
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    sys.argv = ["medloom", *arguments]
    cli.main()


class Job:
    """One launch of a command, whose processes get their ranks as they would from `torchrun`."""

    def __init__(self, arguments: list[str], run: Path, processes: int, log: Path) -> None:
        self.run, self._log = run, log
        shared = {"WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes}
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        self.ranks = []
        for rank in range(processes):
            variables = shared | {"RANK": rank, "LOCAL_RANK": rank}
            environment = {key: str(value) for key, value in variables.items()}
            self.ranks.append(
                FORKS.Process(
                    target=_command, args=([*arguments, f"--out={run}"], environment, log)
                )
            )
            self.ranks[-1].start()

    @property
    def output(self) -> str:
        return self._log.read_text() if self._log.exists() else ""

    def has_ended(self) -> bool:
        return not any(process.is_alive() for process in self.ranks)

    def reach(self, step: int) -> None:
        wait_until(lambda: steps_logged(self.run) >= step or self.has_ended(), f"step {step}", 600)
        assert steps_logged(self.run) >= step, self.output

    def kill(self) -> None:
        for process in self.ranks:
            process.kill()
            process.join()

    def end(self, status: int = 0, message: str = "") -> Path:
        try:
            wait_until(self.has_ended, f"the end of {self.run}")
        finally:
            self.kill()
        assert self.ranks[0].exitcode == status, self.output
        assert message in self.output, self.output
        assert "Traceback" not in self.output, self.output
        return self.run


class Bench:
    """Holds the synthetic data and a folder for runs."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._numbers = folder, count()
        reports.write_bases()
        terms.write_base()
        self.volumes = phantoms.write_data_set(folder / "volumes")
        self._images = pictures.write_pictures(folder / "pictures")
        rows = [row | {"value": n / 4} for n, row in enumerate(reports.read_rows(self._images))]
        self._values = reports.write_rows(self._images.with_name("values.csv"), rows)
        self._reports = reports.write_reports(folder / "reports")
        self._terms = terms.write_terms(folder / "terms")

    def new_path(self, name: str) -> Path:
        return self.folder / f"{name}-{next(self._numbers)}"

    def arguments(self, recipe: str, data: Path | None = None, **settings: Any) -> list[str]:
        default = self._images if recipe in pictures.TINY else self.volumes
        default = self._values if recipe.startswith("regress") else default
        sources = [data or (self._reports if recipe in reports.TINY else default)]
        sources += [self._terms] * ("knowledge" in recipe)
        flags = phantoms.flags(phantoms.TINY[recipe] | settings)
        return ["train", recipe, *(f"--data={source}" for source in sources), *flags]

    def start(self, arguments: list[str], run: Path | None = None, processes: int = 1) -> Job:
        return Job(arguments, run or self.new_path(arguments[1]), processes, self.new_path("log"))
