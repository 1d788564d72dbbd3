"""The hidden manifest of an output folder: which files medloom wrote, and their checksums."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from enum import Enum, auto
from pathlib import Path

from medloom.core.console import warn
from medloom.io.files import pretty_path
from medloom.io.old_outputs import MARKERS, is_old_file, old_outputs

MANIFEST = ".medloom-files.jsonl"
BACKUP_MARKER = ".medloom-backup"
OUTPUT_MARKERS = frozenset({MANIFEST, *MARKERS})
"""A folder that holds none of these names is not an output folder."""


class Status(Enum):
    ABSENT = auto()
    UNCHANGED = auto()
    EDITED = auto()
    UNVERIFIED = auto()
    """An earlier release wrote the file and kept no checksum, so it may have been edited."""
    FOREIGN = auto()


@dataclass(frozen=True)
class Version:
    """One version of a file, as medloom wrote it."""

    name: str
    kind: str
    sha256: str | None = None
    size: int = 0
    mtime_ns: int = 0
    content: str | None = None
    """A digest of what the file says, where that can be the same in files whose bytes differ."""

    @classmethod
    def of(cls, file: Path, name: str, kind: str, content: str | None) -> "Version":
        stat = file.stat()
        return cls(name, kind, _sha256(file), stat.st_size, stat.st_mtime_ns, content)


class FileManifest:
    """An append-only JSON Lines file, which several processes may add to.

    A version is recorded before its file is moved into place, and the earlier versions stay listed.
    So whenever a process is killed, the file that it leaves is one of those listed.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._path, self._bytes_read = folder, folder / MANIFEST, 0
        old = {} if self._path.exists() else old_outputs(folder)
        self._unsaved = [Version(name, kind) for name, kind in old.items()]
        self.versions = {version.name: [version] for version in self._unsaved}
        self._read_new_lines()

    def status(self, name: str, kind: str, quick: bool = False) -> Status:
        """`quick` trusts an unchanged size and date, which is not enough to overwrite a file."""
        path = self._folder / name
        if not os.path.lexists(path):
            return Status.ABSENT
        self._read_new_lines()
        if not (versions := self.versions.get(name)):
            return Status.UNVERIFIED if is_old_file(path, kind) else Status.FOREIGN
        if versions[-1].kind != kind:
            return Status.FOREIGN
        if not (hashed := [version for version in versions if version.sha256]):
            return Status.UNVERIFIED
        with suppress(OSError):
            stat = path.stat()
            alike = [version for version in hashed if version.size == stat.st_size]
            if quick and any(version.mtime_ns == stat.st_mtime_ns for version in alike):
                return Status.UNCHANGED
            if alike and _sha256(path) in {version.sha256 for version in alike}:
                return Status.UNCHANGED
        return Status.EDITED

    def add(self, version: Version) -> None:
        lines = "".join(f"{json.dumps(asdict(new))}\n" for new in (*self._unsaved, version))
        try:
            with self._path.open("ab", buffering=0) as file:
                # The first newline ends a line that a crash cut short.
                file.write(f"\n{lines}".encode())
                os.fsync(file.fileno())
        except PermissionError:  # in a shared folder, it may belong to another account
            warn(f"{pretty_path(self._path)} is read-only, so {version.name} is not listed in it.")
        self._unsaved = []
        self._read_new_lines()

    def _read_new_lines(self) -> None:
        with suppress(OSError), self._path.open("rb") as lines:
            lines.seek(self._bytes_read)
            for line in (line for line in lines if line.endswith(b"\n")):
                self._bytes_read += len(line)
                with suppress(ValueError, TypeError):
                    version = Version(**json.loads(line))
                    # A folder may come from anywhere, and must not vouch for files outside it.
                    if not (Path(version.name).anchor or ".." in Path(version.name).parts):
                        self.versions.setdefault(version.name, []).append(version)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
