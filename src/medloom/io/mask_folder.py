"""The folder of predicted masks: the names of its files, `labels.json` and `volumes.csv`."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from medloom.core.console import warn
from medloom.io.file_manifest import Status
from medloom.io.files import UnusableFile, file_name, pretty_path, read_json, write_json
from medloom.io.outputs import OutputFolder
from medloom.io.predictions import Manifest, digest_of
from medloom.io.tables import write_csv

LABELS, VOLUMES = "labels.json", "volumes.csv"


class MaskFolder:
    """Files are named by their path in the folder, as `OutputFolder` takes them."""

    def __init__(self, files: OutputFolder, labels: Mapping[int, str], suffix: str) -> None:
        self.files, self.path, self.suffix = files, files.path, suffix
        self._labels = {str(value): name for value, name in labels.items()}
        self.manifest = Manifest(self.path, "masks", is_valid=True)

    def label_map(self, case: str) -> str:
        return f"{case}{self.suffix}"

    def separate(self, case: str, label: str) -> str:
        return f"{case}/{file_name(label)}{self.suffix}"

    def probability(self, case: str, label: str) -> str:
        return f"{case}/{file_name(label)}.probability{self.suffix}"

    def check(self, masks: Iterable[str]) -> None:
        """Refuses a folder whose files these `masks` and their tables would replace or misname."""
        if not self._has_our_labels():
            self.files.check([LABELS])
            if self._has_other_labels() and not self.files.overwrite:
                raise UnusableFile(self.path, "holds masks of other labels. Choose another --out.")
        self.files.check([*masks, VOLUMES])

    def _has_our_labels(self) -> bool:
        with suppress(UnusableFile):
            return self._labels == {
                value: name for value, name in read_json(self.path / LABELS).items() if value != "0"
            }
        return False

    def _has_other_labels(self) -> bool:
        """Returns whether an earlier call wrote other labels, whatever was edited since."""
        status = self.files.status(LABELS)
        if status is Status.EDITED:
            return self.files.last_content(LABELS) != digest_of(self._labels)
        return status in (Status.UNCHANGED, Status.UNVERIFIED)

    def write_labels(self) -> None:
        """A file with the same labels is not rewritten, since it may be the user's."""
        if self._has_our_labels():
            return
        if self._has_other_labels():
            warn(f"{LABELS} no longer describes the earlier masks in {pretty_path(self.path)}.")
        with self.files.writing(LABELS, digest_of(self._labels)) as path:
            write_json(path, self._labels)

    def remove_stale(self, case: str) -> None:
        """Removes an earlier prediction's per-label files, which would not match the new mask."""
        for label in self._labels.values() if (self.path / case).is_dir() else ():
            self.files.remove_stale([self.separate(case, label), self.probability(case, label)])

    def write_volumes(self, cases: Collection[str], is_2d: bool) -> None:
        """Lists the sizes in the masks of earlier calls, and then in those of `cases`."""
        rows: list[dict[str, object]] = []
        order = {case: number for number, case in enumerate(cases)}
        for entry in sorted(self.manifest.entries.values(), key=lambda e: order.get(e.name, -1)):
            in_pixels = is_2d if entry.suffix == self.suffix else entry.suffix == ".png"
            unit = "pixels" if in_pixels else "volume_ml"
            rows += (
                {"case": entry.name, "label": label, "volume_ml": ""} | {unit: size}
                for label, size in (entry.result or {}).items()
            )
        with self.files.writing(VOLUMES, digest_of(sorted(map(str, rows)))) as path:
            write_csv(path, rows)
