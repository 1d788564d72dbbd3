"""The folder that `predict` writes masks to."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from medloom.io.files import UnusableFile, file_name, read_json, write_json, write_text
from medloom.io.nifti import is_nifti
from medloom.io.tables import read_table, write_csv

_VOLUME_COLUMNS = ("case", "label", "volume_ml")


def holds_predictions(folder: Path) -> bool:
    return (folder / "volumes.csv").is_file() and (folder / "labels.json").is_file()


class MaskFolder:
    def __init__(self, path: Path, labels: Mapping[int, str]) -> None:
        self.path = path
        self._labels = {str(value): name for value, name in labels.items()}
        self._labels_file, self._volumes_file = path / "labels.json", path / "volumes.csv"
        self._is_ours = holds_predictions(path)

    def label_map(self, case: str) -> Path:
        return self.path / f"{case}.nii.gz"

    def separate(self, case: str, label: str) -> Path:
        return self.path / case / f"{file_name(label)}.nii.gz"

    def probability(self, case: str, label: str) -> Path:
        return self.path / case / f"{file_name(label)}.probability.nii.gz"

    def refuse_to_overwrite(self, cases: Iterable[str], inputs: Collection[Path]) -> None:
        """Only an earlier prediction of the same labels may be replaced."""
        if self.path.is_file() or is_nifti(self.path):
            raise UnusableFile(self.path, "names a file. Choose a folder for --out.")
        if self._is_ours and read_json(self._labels_file) != self._labels:
            raise UnusableFile(self.path, "holds masks of other labels. Choose another --out.")
        targets = [self._labels_file, self._volumes_file]
        for case in cases:
            targets.append(self.label_map(case))
            for label in self._labels.values() if (self.path / case).exists() else ():
                targets += (self.separate(case, label), self.probability(case, label))
        for target in targets:
            if target.exists() and (target in inputs or not self._is_ours):
                raise UnusableFile(
                    target, "exists, and is no earlier prediction. Choose another --out."
                )

    def begin(self, case: str) -> None:
        """An earlier prediction's files for each label go: they would not match the new mask."""
        for label in self._labels.values() if (self.path / case).exists() else ():
            self.separate(case, label).unlink(missing_ok=True)
            self.probability(case, label).unlink(missing_ok=True)
        if not self._is_ours:
            write_json(self._labels_file, self._labels)
            write_text(self._volumes_file, ",".join(_VOLUME_COLUMNS) + "\n")
            self._is_ours = True

    def add_volumes(self, volumes_ml: Mapping[str, Mapping[str, float]]) -> None:
        """The rows of other cases, from earlier calls, stay."""
        earlier = read_table(self._volumes_file, lambda cells: "case" in cells)
        # An apostrophe keeps a name such as `=a` from being a formula.
        rows = earlier.values() if earlier else ()
        kept = [row for row in rows if row["case"].removeprefix("'") not in volumes_ml]
        new = [
            dict(zip(_VOLUME_COLUMNS, (case, label, volume), strict=True))
            for case, by_label in volumes_ml.items()
            for label, volume in by_label.items()
        ]
        write_csv(self._volumes_file, [*kept, *new])
