"""Finds and reads the file that names the values of a source's masks."""

from collections.abc import Collection, Sequence
from pathlib import Path

from medloom.data.cases import Source
from medloom.data.labels import parse_labels, parse_regions
from medloom.io import names
from medloom.io.file_manifest import FileManifest, Status
from medloom.io.files import UnusableFile, read_json
from medloom.io.tables import read_table


def source_with_names(path: Path, masks: Collection[Path], folders: Sequence[Path]) -> Source:
    """Uses the first `labels.json` in the folders, or else BIDS's `dseg.tsv` below the first."""
    file = next((f / "labels.json" for f in folders if _has_labels_json(f, masks)), None)
    file = file or _bids_table(masks, folders[0])
    return source_named_by(file, path) if file else Source(path)


def source_of_folder(path: Path, masks: Collection[Path], folder: Path) -> Source:
    return source_with_names(path, masks, [folder, *sorted({mask.parent for mask in masks})])


def _has_labels_json(folder: Path, masks: Collection[Path]) -> bool:
    """The `labels.json` that `predict` wrote names only predicted masks."""
    if not (folder / "labels.json").is_file():
        return False
    manifest = FileManifest(folder)
    if manifest.status("labels.json", "prediction") in (Status.EDITED, Status.FOREIGN):
        return True
    predicted = {folder / name for name in manifest.versions}
    return bool(masks) and {*masks} <= predicted | {path.parent for path in predicted}


def _bids_table(masks: Collection[Path], root: Path) -> Path | None:
    """Returns the table nearest to the first mask whose name has only entities of the mask's."""
    if not (mask := min((m for m in masks if names.stem(m).endswith("dseg")), default=None)):
        return None
    folders = (folder for folder in mask.parents if folder.is_relative_to(root))
    tables = (table for folder in folders for table in sorted(folder.glob("*dseg.tsv"))[::-1])
    return next((t for t in tables if {*t.stem.split("_")} <= {*names.stem(mask).split("_")}), None)


def source_named_by(file: Path, path: Path, in_class_order: bool = True) -> Source:
    """`file` is a `labels.json`, a `dataset.json` or a `dseg.tsv`.

    With `in_class_order`, regions get the values of nnU-Net's `regions_class_order`.
    """
    order = None
    if file.suffix.lower() == ".tsv":
        if not (rows := read_table(file, lambda cells: {*cells} >= {"index", "name"})):
            raise UnusableFile(file, "needs the columns `index` and `name`. Add them.")
        declared = {row["index"]: row["name"] for row in rows.values()}
    elif file.name == "labels.json":
        declared = read_json(file)
    else:
        content = read_json(file)
        declared, order = content.get("labels", {}), content.get("regions_class_order")
    entries = declared.values() if isinstance(declared, dict) else ()
    if not any(isinstance(entry, list) and len(entry) > 1 for entry in entries):
        return Source(path, *parse_labels(declared, file), label_names=file)
    labels, ignore, regions = parse_regions(declared, order if in_class_order else None, file)
    return Source(path, labels, ignore, regions=regions, label_names=file)
