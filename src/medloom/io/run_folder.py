"""The files of a run folder, and the lock that keeps a second run out of it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from medloom.core.settings import Tree
from medloom.io.files import PARTIAL, UnusableFile, is_occupied, make_folder, read_json, read_yaml
from medloom.io.model_folder import check_format
from medloom.io.upgrade import upgrade_run

FORMAT_VERSION = 3

# The loader processes of a killed run hold its lock for up to five seconds.
_LOCK_WAIT_S = 6


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.inputs = path / "inputs.json"
        self.splits = path / "splits.csv"
        self.metrics = path / "metrics.jsonl"
        self.validation = path / "validation.csv"
        self.warnings = path / "warnings.json"
        self.checkpoints = path / "checkpoints"
        self.tensorboard = path / "tensorboard"
        self.trackers = path / "trackers.json"
        self.report = path / "report.html"
        self.model = path / "model"
        self.snapshots = path / "snapshots"
        self.keys = path / "private" / "keys.json"

    @classmethod
    def around(cls, model: Path) -> "RunFolder | None":
        """Returns the run that a model folder lies in, if it has not been copied out of it."""
        run = cls(model.parent)
        if run.model != model and (run := cls(run.path.parent)).snapshots != model.parent:
            return None
        return run if run.config.is_file() and run.inputs.is_file() else None

    def snapshot(self, step: int) -> Path:
        return self.snapshots / f"step-{step:06d}"

    def signatures(self, revision: int) -> Path:
        """The training scans' signatures. Those of another revision cannot be compared."""
        return self.keys.with_name(f"signatures-{revision}.txt")

    def planned_steps(self) -> int | None:
        steps = str(read_yaml(self.config).get("steps"))
        return int(steps) if steps.isdecimal() else None

    def saved_settings(self) -> Tree | None:
        """Returns None if a new run may start here. A folder with other content is refused."""
        if self.config.is_file() and "format_version" in (settings := read_yaml(self.config)):
            check_format(self.config, settings["format_version"], FORMAT_VERSION)
            return upgrade_run(settings)
        if is_occupied(self.path):
            raise UnusableFile(
                self.path,
                "exists and is not a medloom run. Choose a new or empty folder for --out.",
            )
        return None

    @property
    def finished(self) -> bool:
        # The report is the last file that a run writes.
        return self.report.is_file() and (self.model / "config.json").is_file()

    def read_warnings(self) -> list[str]:
        """Returns the warnings about the validation scores. A run without any has no such file."""
        return read_json(self.warnings)["warnings"] if self.warnings.is_file() else []

    def read_metrics(self) -> list[dict[str, Any]]:
        with self.metrics.open(encoding="utf-8") as lines:
            return [json.loads(line) for line in lines]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder and locks it against other processes. A crash releases the lock."""
        is_new = not self.path.exists()
        make_folder(self.path)
        lock = self.path / ".lock"
        try:
            acquired = FileLock(lock).acquire(timeout=_LOCK_WAIT_S)
        except Timeout:
            raise UnusableFile(
                self.path, "is in use by a run that is still going. Wait for it, or stop it first."
            ) from None
        try:
            with acquired:
                self._remove_partial_files()
                yield
        finally:
            if is_new and not self.config.exists():
                with suppress(OSError):
                    lock.unlink(missing_ok=True)
                    self.path.rmdir()

    def _remove_partial_files(self) -> None:
        """Removes what a killed run leaves. Folders belong to other commands, which may be live."""
        folders = self.path, self.model, self.checkpoints, self.keys.parent
        for folder in (*folders, *self.snapshots.glob("step-*")):
            for leftover in filter(Path.is_file, folder.glob(f"{PARTIAL}*")):
                leftover.unlink(missing_ok=True)
