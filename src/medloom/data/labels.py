"""Segmentation labels and image-level classes: parsing, matching and merging them by name."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from medloom.data.cases import Case
from medloom.io.files import UnusableFile, read_json
from medloom.io.volume import Array

Labels = dict[int, str]
"""The name of each mask value except 0, the background."""

IGNORED = -1
"""The value of voxels that losses and metrics skip: padding, and a data set's ignore label."""

MAX_VALUE = np.iinfo(np.int16).max
MAX_GRADES = 10

UNCERTAIN = -1
"""Marks a label that losses and metrics skip: a −1 in a table, or a class that a source lacks."""


def parse_labels(declared: Any, path: Path) -> tuple[Labels | None, int | None]:
    """Parses Decathlon's value → name or nnU-Net's name → value into labels and an ignore label."""
    if not isinstance(declared, dict):
        raise UnusableFile(path, 'must give its labels as {"background": 0, "liver": 1}.')
    labels: Labels = {}
    for key, entry in declared.items():
        entry = entry[0] if isinstance(entry, list) and len(entry) == 1 else entry
        numbered = key.isdecimal() and isinstance(entry, str)
        value, name = (key, entry) if numbered else (str(entry), key)
        if not value.isdecimal() or int(value) > MAX_VALUE:
            raise UnusableFile(path, f"gives {name!r} the value {value}. Use 0 to {MAX_VALUE}.")
        if int(value) in labels or label_key(name) in map(label_key, labels.values()):
            raise UnusableFile(path, f"declares {name!r}, or its value {value}, twice. Keep one.")
        labels[int(value)] = name.strip()
    labels.pop(0, None)
    ignore = next((value for value, name in labels.items() if name == "ignore"), None)
    return {value: labels[value] for value in sorted(labels) if value != ignore} or None, ignore


def parse_regions(
    declared: dict[str, Any], class_order: Any, path: Path
) -> tuple[Labels, int | None, dict[int, tuple[int, ...]]]:
    """Parses nnU-Net's region-based labels.

    `class_order` gives each region's value in a predicted label map, by default 1, 2, ...
    """
    values = {
        name: entry if isinstance(entry, list) else [entry] for name, entry in declared.items()
    }
    for name, region in values.items():
        if not (region and all(type(value) is int and 0 <= value <= MAX_VALUE for value in region)):
            raise UnusableFile(path, f"gives {name!r} the values {region}. Use 0 to {MAX_VALUE}.")
    ignore = values.pop("ignore", [None])[0]
    names = [name for name, region in values.items() if region != [0]]
    order = [*range(1, len(names) + 1)] if class_order is None else class_order
    if not (isinstance(order, list) and len(order) == len(names) and all(order)):
        raise UnusableFile(
            path, f"has {len(names)} regions, so regions_class_order needs as many values above 0."
        )
    labels = parse_labels(dict(zip(names, order, strict=True)), path)[0] or {}
    by_name = {name.strip(): tuple(region) for name, region in values.items()}
    return labels, ignore, {number: by_name[name] for number, name in labels.items()}


def read_label_names(folder: Path) -> Labels | None:
    """Reads the folder's `labels.json`, in the format that `predict` writes."""
    path = folder / "labels.json"
    return parse_labels(read_json(path), path)[0] if path.is_file() else None


def label_key(name: str) -> str:
    """Normalises a name, so that `Left_Kidney` and `left kidney` are the same label."""
    return " ".join(name.casefold().replace("_", " ").split())


def is_unnamed(labels: Labels) -> bool:
    return all(name == str(value) for value, name in labels.items())


def pair_labels(truth: Labels, predicted: Labels) -> dict[str, tuple[int, int]]:
    """Returns each shared label's ground-truth and predicted value.

    Labels are matched by name, or by value if either side has no names.
    """
    if is_unnamed(truth):
        return {name: (value, value) for value, name in predicted.items()}
    if is_unnamed(predicted):
        return {name: (value, value) for value, name in truth.items() if value in predicted}
    values = {label_key(name): value for value, name in truth.items()}
    return {
        name: (values[label_key(name)], value)
        for value, name in predicted.items()
        if label_key(name) in values
    }


def merge_labels(sources: Iterable[Labels]) -> Labels:
    """Merges labels by name. Each keeps its value from the first source, unless that is in use."""
    merged: Labels = {}
    for labels in sources:
        names = set(map(label_key, merged.values()))
        for value, name in labels.items():
            if label_key(name) not in names:
                merged[max(merged) + 1 if value in merged else value] = name
    return dict(sorted(merged.items()))


def to_label_values(classes: Array, labels: Labels) -> Array:
    """Converts class indices 0, 1, ... to label values."""
    values = np.array([0, *labels])
    return values.astype(np.uint8 if values.max() < 256 else np.int16)[classes]


def labelled_in(source: Labels, target: Labels) -> list[bool]:
    """Returns which `target` labels the source has. One that it lacks is unknown, not absent."""
    names = set(map(label_key, source.values()))
    return [label_key(name) in names for name in target.values()]


def class_numbers(source: Labels, target: Labels) -> Array:
    """Returns a look-up table from a source's mask values to class indices, in `target` order.

    Labels that are not in `target` become background, and `IGNORED` is preserved.
    """
    classes = {label_key(name): number for number, name in enumerate(target.values(), start=1)}
    table = np.zeros(max(source, default=0) + 2, np.int16)
    for value, name in source.items():
        table[value] = classes.get(label_key(name), 0)
    table[IGNORED] = IGNORED
    return table


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]
    multi_label: bool

    @classmethod
    def of(cls, cases: Sequence[Case]) -> "Classes":
        """Collects the classes that occur in any case, merging those of all sources by name."""
        sources = {case.source.path: case.source for case in cases if case.class_labels is not None}
        present = {label_key(name) for case in cases for name in classes_of(case)}
        names: dict[str, str] = {}
        for name in (name for source in sources.values() for name in source.classes):
            if label_key(name) in present:
                names.setdefault(label_key(name), name)
        return cls(tuple(names.values()), any(source.multi_label for source in sources.values()))

    def truth(self, cases: Sequence[Case]) -> Array:
        """Returns a (cases, classes) matrix of 1, 0 and `UNCERTAIN`.

        The row of an unlabelled case is `UNCERTAIN` throughout.
        """
        columns = {label_key(name): column for column, name in enumerate(self.names)}
        truth = np.full((len(cases), len(columns)), UNCERTAIN, np.int8)
        default_rows: dict[Path, Array] = {}
        for row, case in zip(truth, cases, strict=True):
            if case.class_labels is None:
                continue
            source = case.source
            if source.path not in default_rows:
                multi_class = not (self.multi_label or source.multi_label)
                known = set(map(label_key, source.classes))
                default_rows[source.path] = np.array(
                    [0 if multi_class or key in known else UNCERTAIN for key in columns]
                )
            row[:] = default_rows[source.path]
            for name, value in case.class_labels.items():
                if (column := columns.get(label_key(name))) is not None:
                    row[column] = value
        return truth


def classes_of(case: Case) -> list[str]:
    return [name for name, value in (case.class_labels or {}).items() if value == 1]


def as_number(text: str) -> float | None:
    """Reads a number as a table may hold it: also with a decimal comma, or as DICOM's age 045Y."""
    match = re.fullmatch(
        r"([+-]?(?:\d{1,15}(?:[.,]\d+)?|\.\d+)(?:[eE][+-]?\d\d?)?)Y?",
        text.strip().replace("−", "-"),
    )
    # 1,200 is ambiguous: it may mean 1200 or 1.2.
    if not match or re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", match[1]):
        return None
    return float(match[1].replace(",", "."))


def are_measurements(names: Collection[str]) -> bool:
    """Returns whether these classes are many numbers, other than the indices 0, 1, 2, ..."""
    numbers = {*map(as_number, names)}
    are_indices = numbers in ({*range(len(names))}, {*range(1, len(names) + 1)})
    return None not in numbers and len(numbers) > MAX_GRADES and not are_indices
