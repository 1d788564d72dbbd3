"""The outputs of `predict`: `predictions.csv` or a folder of masks, each with a manifest.

The manifest records what was written, so that a later call neither repeats nor replaces it.
"""

import hashlib
import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from medloom.io.files import UnusableFile, file_name, make_folder, read_json, write_json, write_text
from medloom.io.names import NIFTI, has_suffix
from medloom.io.tables import Rows, column_key, read_table, unquoted, write_csv
from medloom.io.volume import Array

_LEADING_COLUMNS = ("image", "label")
_VOLUME_COLUMNS = ("case", "label", "volume_ml")
_MASK_SUFFIXES = (*NIFTI, ".png", ".dcm")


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


@dataclass(frozen=True)
class PredictionsFile:
    """`predictions.csv` holds each image, its label, and each class's probability."""

    folder: Path

    @property
    def path(self) -> Path:
        return self.folder / "predictions.csv"

    def _rows(self) -> Rows | None:
        return read_table(self.path, lambda cells: _LEADING_COLUMNS[0] in cells)

    def refuse_to_overwrite(self, classes: Sequence[str], inputs: Iterable[Path]) -> None:
        """Only an earlier prediction of the same classes may be replaced."""
        if self.folder.is_file() or self.folder.suffix == ".csv":
            raise UnusableFile(self.folder, "is a file name. Choose a folder for --out.")
        if self.path.exists():
            rows = self._rows()
            earlier = [unquoted(text) for text in rows.headings.values()] if rows else []
            if self.path in inputs or earlier != [*_LEADING_COLUMNS, *map(_heading, classes)]:
                raise UnusableFile(
                    self.path,
                    "exists, and is not an earlier prediction of these classes. "
                    "Choose another --out.",
                )

    def write(
        self, images: Sequence[str], labels: Sequence[str], classes: Sequence[str], values: Array
    ) -> None:
        headings = [*_LEADING_COLUMNS, *map(_heading, classes)]
        rows = zip(images, labels, *values.T.tolist(), strict=True)
        write_csv(self.path, [dict(zip(headings, row, strict=True)) for row in rows], rounded=False)

    def read(self) -> tuple[list[str], list[str], Array]:
        """Returns the image names as written, the classes, and (images, classes) probabilities."""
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
        return [row["image"] for row in rows.values()], classes, values


def _heading(name: str) -> str:
    return f"{name} (class)" if column_key(name) in _LEADING_COLUMNS else name


def _number(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan


def holds_predictions(folder: Path) -> bool:
    return (folder / "volumes.csv").is_file() and (folder / "labels.json").is_file()


class MaskFolder:
    def __init__(self, path: Path, labels: Mapping[int, str], suffix: str) -> None:
        self.path, self.suffix = path, suffix
        self._labels = {str(value): name for value, name in labels.items()}
        self._labels_file, self._volumes_file = path / "labels.json", path / "volumes.csv"
        self._holds_predictions = holds_predictions(path)
        self.manifest = Manifest(path, "masks", self._holds_predictions)

    def label_map(self, case: str) -> Path:
        return self.path / f"{case}{self.suffix}"

    def separate(self, case: str, label: str) -> Path:
        return self.path / case / f"{file_name(label)}{self.suffix}"

    def probability(self, case: str, label: str) -> Path:
        return self.path / case / f"{file_name(label)}.probability{self.suffix}"

    def _per_label_files(self, case: str) -> list[Path]:
        labels = self._labels.values() if (self.path / case).exists() else ()
        return [path(case, label) for label in labels for path in (self.separate, self.probability)]

    def refuse_to_overwrite(self, cases: Iterable[str], inputs: Collection[Path]) -> None:
        """Only an earlier prediction of the same labels may be replaced."""
        if self.path.is_file() or has_suffix(self.path, _MASK_SUFFIXES):
            raise UnusableFile(self.path, "is a file name. Choose a folder for --out.")
        if self._holds_predictions and read_json(self._labels_file) != self._labels:
            raise UnusableFile(self.path, "holds masks of other labels. Choose another --out.")
        known = {entry.name for entry in self.manifest.entries.values()}
        known |= {row["case"] for row in self._rows()} if self._holds_predictions else set()
        targets = dict.fromkeys([self._labels_file, self._volumes_file], self._holds_predictions)
        for case in cases:
            files = [self.label_map(case), *self._per_label_files(case)]
            targets |= dict.fromkeys(files, case in known)
        for target, is_prediction in targets.items():
            if target.exists() and (target in inputs or not is_prediction):
                raise UnusableFile(
                    target, "exists, and is not an earlier prediction. Choose another --out."
                )

    def begin(self, case: str) -> None:
        """Deletes an earlier prediction's per-label files, which would not match the new mask."""
        for path in self._per_label_files(case):
            path.unlink(missing_ok=True)
        self.claim()

    def claim(self, writes: bool = True) -> None:
        """Marks the folder as holding predictions. Only one of several ranks `writes`."""
        if writes and not self._holds_predictions:
            self.manifest.clear()
            write_json(self._labels_file, self._labels)
            write_text(self._volumes_file, ",".join(_VOLUME_COLUMNS) + "\n")
        self._holds_predictions = True

    def add_sizes(self, sizes: Mapping[str, Mapping[str, float]], unit: str) -> None:
        """Writes sizes to the column `unit` (`volume_ml` or `pixels`), and keeps other cases."""
        kept = [row for row in self._rows() if row["case"] not in sizes]
        new = [
            {"case": case, "label": label, "volume_ml": ""} | {unit: size}
            for case, by_label in sizes.items()
            for label, size in by_label.items()
        ]
        write_csv(self._volumes_file, [*kept, *new])

    def _rows(self) -> list[dict[str, str]]:
        rows = read_table(self._volumes_file, lambda cells: "case" in cells)
        cells = rows.values() if rows else ()
        return [{key: unquoted(cell) for key, cell in row.items()} for row in cells]
