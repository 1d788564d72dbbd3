"""`predictions.csv`, and the manifest of predicted scans, which lets a later call skip them."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from medloom.io.files import UnusableFile, make_folder
from medloom.io.tables import Rows, column_key, read_table, unquoted
from medloom.io.volume import Array

_LEADING_COLUMNS = ("image", "label")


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
    models: Sequence[Sequence[str]] = ()
    """The path and the checksum of each model, so that `evaluate` can check for leaks."""
    review: Mapping[str, Any] | None = None
    """The fields of its `Review`. An earlier release made none."""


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


@dataclass(frozen=True)
class PredictionsFile:
    """`predictions.csv` holds each image, its label, and each class's probability; or its value."""

    folder: Path

    @property
    def path(self) -> Path:
        return self.folder / "predictions.csv"

    def _rows(self) -> Rows | None:
        return read_table(self.path, lambda cells: _LEADING_COLUMNS[0] in cells)

    def headings(self) -> list[str]:
        return [unquoted(text) for text in rows.headings.values()] if (rows := self._rows()) else []

    @property
    def holds_values(self) -> bool:
        return [*map(column_key, self.headings())] == ["image", "value"]

    def read_values(self) -> tuple[list[str], Array]:
        """Returns the images, and the value of each."""
        rows = self._rows() or Rows(())
        for number, row in rows.items():
            if not math.isfinite(_number(row["value"])):
                raise UnusableFile(
                    self.path, f"has {row['value']!r} in row {number}. Write a number."
                )
        return self.images(), np.array([_number(row["value"]) for row in rows.values()])

    def images(self) -> list[str]:
        return [row["image"] for row in rows.values()] if (rows := self._rows()) else []

    def read(self) -> "PredictedLabels":
        rows = self._rows()
        columns = [key for key in rows.headings if key not in _LEADING_COLUMNS] if rows else []
        if not (rows and columns):
            raise UnusableFile(
                self.path, "needs a column `image`, and a column of probabilities for each class."
            )
        values = np.array([[_number(row[key]) for key in columns] for row in rows.values()])
        if (invalid := np.argwhere(~((values >= 0) & (values <= 1)))).size:
            number, key = list(rows)[invalid[0, 0]], columns[invalid[0, 1]]
            raise UnusableFile(
                self.path,
                f"has {rows[number][key]!r} in row {number} of the column {rows.headings[key]}. "
                "Write a probability, from 0 to 1.",
            )
        classes = [unquoted(rows.headings[key]).removesuffix(" (class)") for key in columns]
        images, labels = ([row.get(key, "") for row in rows.values()] for key in _LEADING_COLUMNS)
        return PredictedLabels(images, [*map(unquoted, labels)], tuple(classes), values)


class PredictedLabels(NamedTuple):
    images: list[str]
    labels: list[str]
    classes: tuple[str, ...]
    probabilities: Array
    """Its shape is (images, classes)."""


def holds_probabilities(rows: Rows) -> bool:
    """Recognises any tool's predicted labels: each has a column with its probability."""
    scores = [_number(row.get(column_key(row.get("label", "")), "")) for row in rows.values()]
    return all(0 <= value <= 1 for value in scores) and any(0 < value < 1 for value in scores)


def class_heading(name: str) -> str:
    return f"{name} (class)" if column_key(name) in _LEADING_COLUMNS else name


def _number(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan
