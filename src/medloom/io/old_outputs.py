"""Recognises the outputs of earlier releases, which wrote no manifest of files and checksums."""

import re
import zipfile
from contextlib import suppress
from itertools import product
from pathlib import Path

from medloom.io.files import UnusableFile, file_name, read_json
from medloom.io.predictions import Manifest

MARKERS = (".medloom-masks.jsonl", ".medloom-labels.jsonl", "cases.csv", "comparison.json")
"""A folder without any of these holds no old output that could be taken for data."""

_SIGNATURES = {
    ("prediction", "predictions.csv"): rb"image\W+label",
    ("evaluation", "cases.csv"): rb"label,dice,nsd,hd95|true_label,predicted_label"
    rb"|place_of_(report|answer)",
    ("evaluation", "report.html"): b"<title>Evaluation of",
    ("comparison", "report.html"): b"<title>Did pre-training help",
}
_COMPARISON_FILES = ("comparison.json", "comparison.csv", "label-efficiency.png")
_MASK_SUFFIXES = (".nii.gz", ".png", ".dcm")


def old_outputs(folder: Path) -> dict[str, str]:
    """Returns the kind of each old output in a folder, by its relative path."""
    kinds = dict.fromkeys(_mask_files(folder), "prediction")
    if (folder / "trials").is_dir() and (folder / "comparison.json").is_file():
        kinds |= dict.fromkeys(_COMPARISON_FILES, "comparison")
    kinds |= {
        name: kind
        for (kind, name), signature in _SIGNATURES.items()
        if _starts_with(folder / name, signature)
        and (kind != "prediction" or (folder / ".medloom-labels.jsonl").is_file())
    }
    return {name: kind for name, kind in kinds.items() if (folder / name).is_file()}


def is_old_file(path: Path, kind: str) -> bool:
    """Recognises the outputs that the user names, and that may therefore be called anything."""
    if kind == "embedding" and zipfile.is_zipfile(path):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return sorted(archive.namelist()) == ["embeddings.npy", "paths.npy"]
    return kind == "inspection" and _starts_with(path, b"<title>Inspection of")


def _starts_with(path: Path, signature: bytes) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return bool(re.search(signature, file.read(2**16)))
    return False


def _mask_files(folder: Path) -> list[str]:
    if not (entries := Manifest(folder, "masks", is_valid=True).entries.values()):
        return []
    labels = []
    with suppress(UnusableFile):
        labels = [file_name(str(label)) for label in read_json(folder / "labels.json").values()]
    names = ["labels.json", "volumes.csv"]
    for entry in entries:
        stems = [entry.name]
        if (folder / entry.name).is_dir():
            stems += (f"{entry.name}/{n}{end}" for n in labels for end in ("", ".probability"))
        # The entry of an unfinished mask has no suffix.
        names += map("".join, product(stems, [entry.suffix] if entry.suffix else _MASK_SUFFIXES))
    return names
