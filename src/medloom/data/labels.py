"""The names of mask values, and how several sources' labels become one set."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from medloom.io.files import UnusableFile, read_json
from medloom.io.volume import Array

Labels = dict[int, str]
"""The name of each mask value but 0, the background."""

IGNORED = -1
"""The value of voxels that no loss or score may use: padding, and a data set's ignore label."""

MAX_VALUE = np.iinfo(np.int16).max


def parse_labels(declared: Any, path: Path) -> tuple[Labels | None, int | None]:
    """Labels and the ignore label, from Decathlon's number → name or nnU-Net's name → number."""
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
    declared: dict[str, Any], path: Path
) -> tuple[Labels, int | None, dict[int, tuple[int, ...]]]:
    """nnU-Net's labels of several values each. They are numbered 1, 2, ... in their order."""
    values = {name: own if isinstance(own, list) else [own] for name, own in declared.items()}
    for name, own in values.items():
        if not (own and all(type(value) is int and 0 <= value <= MAX_VALUE for value in own)):
            raise UnusableFile(path, f"gives {name!r} the values {own}. Use 0 to {MAX_VALUE}.")
    ignore = values.pop("ignore", [None])[0]
    names = [name for name, own in values.items() if own != [0]]
    labels = parse_labels({name: number for number, name in enumerate(names, start=1)}, path)[0]
    return labels or {}, ignore, {n: tuple(values[name]) for n, name in enumerate(names, start=1)}


def read_label_names(*folders: Path) -> Labels | None:
    """The first `labels.json` in these folders, in the form that `predict` writes."""
    for path in (folder / "labels.json" for folder in folders):
        if path.is_file():
            return parse_labels(read_json(path), path)[0]
    return None


def label_key(name: str) -> str:
    """`Left_Kidney` and `left kidney` are one label."""
    return " ".join(name.casefold().replace("_", " ").split())


def is_unnamed(labels: Labels) -> bool:
    return all(name == str(value) for value, name in labels.items())


def pair_labels(truth: Labels, found: Labels) -> dict[str, tuple[int, int]]:
    """Each shared label's value on both sides: matched by name or, lacking names, by value."""
    if is_unnamed(truth):
        return {name: (value, value) for value, name in found.items()}
    if is_unnamed(found):
        return {name: (value, value) for value, name in truth.items() if value in found}
    values = {label_key(name): value for value, name in truth.items()}
    return {
        name: (values[label_key(name)], value)
        for value, name in found.items()
        if label_key(name) in values
    }


def merge_labels(sources: Iterable[Labels]) -> Labels:
    """One label a name. It keeps its first source's value, unless another label has that."""
    merged: Labels = {}
    for labels in sources:
        names = set(map(label_key, merged.values()))
        for value, name in labels.items():
            if label_key(name) not in names:
                merged[max(merged) + 1 if value in merged else value] = name
    return dict(sorted(merged.items()))


def to_label_values(classes: Array, labels: Labels) -> Array:
    """Classes 0, 1, ... as the labels' own values."""
    values = np.array([0, *labels])
    return values.astype(np.uint8 if values.max() < 256 else np.int16)[classes]


def labelled_in(source: Labels, wanted: Labels) -> list[bool]:
    """Which of the wanted labels a source has. One that it lacks is unknown there, not absent."""
    names = set(map(label_key, source.values()))
    return [label_key(name) in names for name in wanted.values()]


def class_numbers(source: Labels, wanted: Labels) -> Array:
    """A look-up table from a source's mask values to classes 1, 2, ... in the order of `wanted`.

    Labels that are not wanted become background, and `IGNORED` stays.
    """
    classes = {label_key(name): number for number, name in enumerate(wanted.values(), start=1)}
    table = np.zeros(max(source, default=0) + 2, np.int16)
    for value, name in source.items():
        table[value] = classes.get(label_key(name), 0)
    table[IGNORED] = IGNORED
    return table
