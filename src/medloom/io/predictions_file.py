"""Reads and writes `predictions.csv`: each image, its label, and each class's probability."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from medloom.io.files import UnusableFile
from medloom.io.tables import Rows, column_key, read_table, unquoted, write_csv
from medloom.io.volume import Array

_LEADING_COLUMNS = ("image", "label")


@dataclass(frozen=True)
class PredictionsFile:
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
