"""`predictions.csv`: an image, its label, and a probability for each class."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from medloom.io.files import UnusableFile
from medloom.io.tables import Rows, column_key, read_table, unquoted, write_csv
from medloom.io.volume import Array

_FIRST = ("image", "label")


@dataclass(frozen=True)
class PredictionsFile:
    folder: Path

    @property
    def path(self) -> Path:
        return self.folder / "predictions.csv"

    def _rows(self) -> Rows | None:
        return read_table(self.path, lambda cells: _FIRST[0] in cells)

    def refuse_to_overwrite(self, classes: Sequence[str], inputs: Iterable[Path]) -> None:
        """Only an earlier prediction of the same classes may be replaced."""
        if self.folder.is_file() or self.folder.suffix == ".csv":
            raise UnusableFile(self.folder, "names a file. Choose a folder for --out.")
        if self.path.exists():
            rows = self._rows()
            earlier = [unquoted(text) for text in rows.headings.values()] if rows else []
            if self.path in inputs or earlier != [*_FIRST, *map(_heading, classes)]:
                raise UnusableFile(
                    self.path,
                    "exists, and is no earlier prediction of these classes. Choose another --out.",
                )

    def write(
        self, images: Sequence[str], labels: Sequence[str], classes: Sequence[str], values: Array
    ) -> None:
        headings = [*_FIRST, *map(_heading, classes)]
        rows = zip(images, labels, *values.T.tolist(), strict=True)
        write_csv(self.path, [dict(zip(headings, row, strict=True)) for row in rows], rounded=False)

    def read(self) -> tuple[list[str], list[str], Array]:
        """The images as they are written, the classes, and (images, classes) probabilities."""
        rows = self._rows()
        columns = [key for key in rows.headings if key not in _FIRST] if rows else []
        if not (rows and columns):
            raise UnusableFile(
                self.path, "needs a column `image`, and a column of probabilities for each class."
            )
        values = np.array([[_number(row[key]) for key in columns] for row in rows.values()])
        if (wrong := np.argwhere(~((values >= 0) & (values <= 1)))).size:
            number, key = list(rows)[wrong[0, 0]], columns[wrong[0, 1]]
            raise UnusableFile(
                self.path,
                f"has {rows[number][key]!r} in row {number} of the column {rows.headings[key]}. "
                "Write a probability, from 0 to 1.",
            )
        classes = [unquoted(rows.headings[key]).removesuffix(" (class)") for key in columns]
        return [row["image"] for row in rows.values()], classes, values


def _heading(name: str) -> str:
    return f"{name} (class)" if column_key(name) in _FIRST else name


def _number(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan
