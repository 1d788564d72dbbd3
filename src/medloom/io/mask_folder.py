"""The folder that `predict` writes masks to."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from medloom.io.files import UnusableFile, file_name, read_json, write_json, write_text
from medloom.io.manifest import Manifest
from medloom.io.names import NIFTI, has_suffix
from medloom.io.tables import read_table, unquoted, write_csv

_VOLUME_COLUMNS = ("case", "label", "volume_ml")
SUFFIXES = (".nii.gz", ".png", ".dcm")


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
        if self.path.is_file() or has_suffix(self.path, (*NIFTI, *SUFFIXES)):
            raise UnusableFile(self.path, "is a file name. Choose a folder for --out.")
        if self._holds_predictions and read_json(self._labels_file) != self._labels:
            raise UnusableFile(self.path, "holds masks of other labels. Choose another --out.")
        known = {entry.name for entry in self.manifest.entries.values()}
        known |= {row["case"] for row in self._rows()} if self._holds_predictions else set()
        targets = dict.fromkeys([self._labels_file, self._volumes_file], self._holds_predictions)
        for case in cases:
            targets |= dict.fromkeys(
                [self.label_map(case), *self._per_label_files(case)], case in known
            )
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
