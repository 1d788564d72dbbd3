"""Writes a command's files without ever losing one of the user's.

    out = OutputFolder(folder, "evaluation")
    out.check(["report.html", "cases.csv"])  # before the long work; it creates nothing
    ...
    with out.writing("cases.csv") as path:  # only one rank writes a given file
        write_csv(path, rows)
    out.remove_stale()  # the files of an earlier evaluation that this one did not write

A command with a single file uses `OutputFolder(file.parent, ...)` and `file.name`.

| The file is                   | What happens                                                    |
|-------------------------------|-----------------------------------------------------------------|
| medloom's, and unchanged      | It is replaced.                                                 |
| medloom's, and edited since   | It stays if the result is the same as before, or else it moves  |
|                               | to a backup. A message says which.                              |
| anyone else's, or other kind  | It is refused, unless `overwrite` is set.                       |
| an input                      | It is always refused.                                           |
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from functools import cached_property
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from medloom.core import ranks
from medloom.core.console import note, warn
from medloom.core.errors import MAX_LISTED
from medloom.io.file_manifest import BACKUP_MARKER, MANIFEST, FileManifest, Status, Version
from medloom.io.files import (
    PathLike,
    UnusableFile,
    check_writable,
    creating,
    make_folder,
    partial_beside,
    pretty_path,
    sync,
)

_BACKUP_REASONS = {
    Status.EDITED: "was edited after medloom wrote it",
    Status.UNVERIFIED: "may have been edited after an earlier version of medloom wrote it",
}


class OutputFolder:
    def __init__(
        self,
        path: Path,
        kind: str,
        overwrite: bool | None = None,
        inputs: Iterable[PathLike] = (),
        flag: str = "--out",
    ) -> None:
        """`kind` is `prediction`, `evaluation`, `comparison`, `inspection` or `embedding`.

        `overwrite` is None for a command without that flag. Files are named by their path in the
        folder, with forward slashes.
        """
        check_writable(path)
        self.path, self.kind, self.overwrite = path, kind, overwrite
        self._inputs, self._remedy = inputs, f"Choose another {flag}"
        self._manifest = FileManifest(path)
        self._written: set[str] = set()
        self._backups: Path | None = None
        self._backup_count = 0

    def status(self, name: str, quick: bool = False) -> Status:
        return self._manifest.status(name, self.kind, quick)

    def last_content(self, name: str) -> str | None:
        """Returns the `content` with which the file was last written, or else its checksum."""
        last = self._manifest.versions[name][-1]
        return last.content or last.sha256

    def check(self, names: Iterable[str]) -> None:
        """Refuses the files that `writing` would refuse."""
        for name in names:
            self._checked_status(name, quick=True)

    @contextmanager
    def writing(self, name: str, content: str | None = None) -> Iterator[Path]:
        """Yields a temporary path, whose file then takes the place of `name`.

        `content` is a digest that tells whether the result is the same as before, if the bytes
        do not tell, as with rows in another order.
        """
        make_folder((self.path / name).parent)
        partial = partial_beside(self.path / name)
        try:
            yield partial
            sync(partial)
            new = Version.of(partial, name, self.kind, content)
            if self._make_way_for(new):
                self._manifest.add(new)
                partial.replace(self.path / name)
            self._written.add(name)
        finally:
            partial.unlink(missing_ok=True)

    def remove_stale(self, names: Iterable[str] | None = None) -> None:
        """Removes the files, by default all, that an earlier call wrote and this one has not.

        An edited one moves to a backup. Files of the user or of another kind stay.
        """
        for name in sorted({*(self._manifest.versions if names is None else names)}):
            status = Status.ABSENT if name in self._written else self.status(name)
            if status in (Status.ABSENT, Status.FOREIGN) or self._is_input(name):
                continue
            if status is Status.UNCHANGED or (self.overwrite and (self.path / name).is_file()):
                (self.path / name).unlink()
            else:
                self.back_up(name, _BACKUP_REASONS[status])

    def back_up(self, name: str, reason: str) -> None:
        """Moves a file to this call's backup folder. The `reason` follows the file's name."""
        if not self._backups or (self._backups / name).exists():
            self._backups = self._new_backup_folder()
        make_folder((backup := self._backups / name).parent)
        (self.path / name).rename(backup)
        self._backup_count += 1
        if self._backup_count <= MAX_LISTED:
            warn(f"{pretty_path(self.path / name)} {reason}. Its backup is {pretty_path(backup)}.")
        elif self._backup_count == MAX_LISTED + 1:
            warn(f"more files are moved to {pretty_path(self._backups)}, for the same reasons.")

    def _make_way_for(self, new: Version) -> bool:
        """Returns False if the file in place is to stay."""
        status = self._checked_status(new.name)
        if status not in _BACKUP_REASONS or self.overwrite or self._adds_nothing_to(new):
            return True
        if status is Status.EDITED and self.last_content(new.name) == (new.content or new.sha256):
            note(f"Keeping {pretty_path(self.path / new.name)}, which was edited.")
            return False
        self.back_up(new.name, _BACKUP_REASONS[status])
        return True

    def _checked_status(self, name: str, quick: bool = False) -> Status:
        path = self.path / name
        for parent in (self.path / folder for folder in Path(name).parents[:-1]):
            if os.path.lexists(parent) and not parent.is_dir():
                raise UnusableFile(parent, f"is a file, not a folder. {self._remedy}.")
        status = self.status(name, quick)
        if status is Status.ABSENT:
            return status
        refusal = f"exists, and is not an earlier {self.kind}"
        if path.is_dir() or self._is_input(name):
            what = "a folder" if path.is_dir() else "an input"
            raise UnusableFile(path, f"{refusal} but {what}. {self._remedy}.")
        if status is Status.FOREIGN and not self.overwrite:
            flag = "" if self.overwrite is None else ", or replace it with --overwrite"
            raise UnusableFile(path, f"{refusal}. {self._remedy}{flag}.")
        return status

    def _is_input(self, name: str) -> bool:
        return os.path.realpath(self.path / name) in self._real_inputs

    @cached_property
    def _real_inputs(self) -> set[str]:
        return {*map(os.path.realpath, self._inputs)}

    def _adds_nothing_to(self, new: Version) -> bool:
        """Returns whether the file in place is empty, or the same as the new one."""
        with suppress(OSError):
            old = Version.of(self.path / new.name, new.name, new.kind, None)
            return not old.size or old.sha256 == new.sha256
        return False

    def _new_backup_folder(self) -> Path:
        name = f"backup-{datetime.now().astimezone():%Y%m%d-%H%M%S}"
        for number in count(1):
            folder = self.path / (name if number == 1 else f"{name}-{number}")
            with suppress(FileExistsError):
                folder.mkdir()
                break
        (folder / BACKUP_MARKER).touch()  # this keeps the backups from being read as data
        return folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Waits until no other call is writing to the folder. Every rank must call it.

    A call that writes nothing leaves nothing behind. A crash releases the lock.
    """
    check_writable(folder)
    with ExitStack() as stack:
        if ranks.is_first():
            stack.enter_context(creating(folder))
            stack.enter_context(_lock(folder))
        ranks.wait_for_all()
        yield


@contextmanager
def _lock(folder: Path) -> Iterator[None]:
    lock = FileLock(file := folder / ".medloom.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        note(f"Waiting for another call that is writing to {pretty_path(folder)}.")
        lock.acquire()
    except OSError as error:
        raise UnusableFile(
            file, f"cannot be locked ({error.strerror}). Choose another --out."
        ) from None
    try:
        yield
    finally:
        if not (folder / MANIFEST).exists():
            with suppress(OSError):
                file.unlink()
        lock.release()
