"""Real `medloom train` processes on tiny data, and the check of what they leave."""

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

PATIENCE_S = 120
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["__main__", "soak.preloaded"])


class NotHere(Exception):
    """This machine lacks what a trial needs."""


def wait_until(happened: Callable[[], object], what: str, patience_s: float = PATIENCE_S) -> None:
    deadline = time.monotonic() + patience_s
    while not happened():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.005)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def children_of(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for own in lists for child in own.read_text().split()]


def assert_like(run: Path, twin: Path) -> None:
    assert model_bytes(run) == model_bytes(twin), f"{run} has other weights than its twin"
    assert metrics_of(run) == metrics_of(twin), f"{run} has other metrics than its twin"
    assert [line["step"] for line in metrics_of(run)] == [*range(1, steps_logged(twin) + 1)]
    assert not [*run.rglob(".partial-*")]


def _command(words: list[str], environment: dict[str, str], log: Path) -> None:
    multiprocessing.set_start_method("fork", force=True)  # the loader's, as in any command
    os.environ |= environment
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    sys.argv = ["medloom", *words]
    cli.main()


class Job:
    """One start of a command, in processes that are told their ranks as by `torchrun`."""

    def __init__(self, words: list[str], run: Path, processes: int, log: Path) -> None:
        self.run, self._log = run, log
        shared = {"WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes}
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        self.ranks = []
        for rank in range(processes):
            own = {key: str(n) for key, n in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            self.ranks.append(
                FORKS.Process(target=_command, args=([*words, f"--out={run}"], own, log))
            )
            self.ranks[-1].start()

    @property
    def output(self) -> str:
        return self._log.read_text() if self._log.exists() else ""

    def has_ended(self) -> bool:
        return not any(own.is_alive() for own in self.ranks)

    def reach(self, step: int) -> None:
        wait_until(lambda: steps_logged(self.run) >= step or self.has_ended(), f"step {step}", 600)
        assert steps_logged(self.run) >= step, self.output

    def kill(self) -> None:
        for own in self.ranks:
            own.kill()
            own.join()

    def end(self, status: int = 0, words: str = "") -> Path:
        try:
            wait_until(self.has_ended, f"the end of {self.run}")
        finally:
            self.kill()
        assert self.ranks[0].exitcode == status, self.output
        assert words in self.output, self.output
        assert "Traceback" not in self.output, self.output
        return self.run


class Bench:
    """The data, and a place for runs."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._numbers = folder, count()
        reports.write_bases()
        terms.write_base()
        self.volumes = phantoms.write_data_set(folder / "volumes")
        self._pictures = pictures.write_pictures(folder / "pictures")
        self._reports = reports.write_reports(folder / "reports")
        self._terms = terms.write_terms(folder / "terms")

    def new_path(self, name: str) -> Path:
        return self.folder / f"{name}-{next(self._numbers)}"

    def words(self, recipe: str, data: Path | None = None, **settings: Any) -> list[str]:
        usual = self._pictures if recipe in pictures.TINY else self.volumes
        sources = [data or (self._reports if recipe in reports.TINY else usual)]
        sources += [self._terms] * ("knowledge" in recipe)
        flags = phantoms.flags(phantoms.TINY[recipe] | settings)
        return ["train", recipe, *(f"--data={own}" for own in sources), *flags]

    def start(self, words: list[str], run: Path | None = None, processes: int = 1) -> Job:
        return Job(words, run or self.new_path(words[1]), processes, self.new_path("log"))
