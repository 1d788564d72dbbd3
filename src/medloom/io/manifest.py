"""Records what `predict` wrote to a folder, so a later call neither repeats nor replaces it."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from medloom.io.files import make_folder


def digest_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class ManifestEntry:
    scan: str
    """A digest of the input's path."""
    name: str
    """The name of the case in the output folder."""
    request: str = ""
    """A digest of the model and the options. It is empty while the files are being written."""
    state: str = ""
    """A digest of the sizes and modification times of the input's files."""
    result: Any = None
    suffix: str = ""
    """The file extension of the mask."""


class Manifest:
    """An append-only JSON Lines file, which survives a crash. A scan's last entry wins."""

    def __init__(self, folder: Path, kind: str, is_valid: bool) -> None:
        self._path = folder / f".medloom-{kind}.jsonl"
        self.entries: dict[str, ManifestEntry] = {}
        if is_valid and self._path.is_file():
            with self._path.open("rb") as lines:
                for line in lines:
                    with suppress(ValueError, TypeError):  # a line that a crash cut short
                        entry = ManifestEntry(**json.loads(line))
                        self.entries[entry.scan] = entry

    def result(self, scan: str, request: str, state: str) -> Any:
        entry = self.entries.get(scan)
        return entry.result if entry and (entry.request, entry.state) == (request, state) else None

    def add(self, entry: ManifestEntry, writes: bool = True) -> None:
        """Adds an entry. If several ranks add the same one, only one of them `writes` it."""
        self.entries[entry.scan] = entry
        if writes:
            make_folder(self._path.parent)
            with self._path.open("a", encoding="ascii") as file:
                file.write(f"\n{json.dumps(asdict(entry))}")

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)
