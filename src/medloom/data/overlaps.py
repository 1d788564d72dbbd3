"""Stores overlapping labels in one label map, with an extra value for each combination."""

from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from medloom.data.labels import IGNORED, MAX_VALUE, Labels, label_key
from medloom.io.files import UnusableFile
from medloom.io.volume import Array

Overlaps = dict[int, tuple[int, ...]]
"""Maps each extra value to the labels that overlap there."""

Nesting = dict[int, tuple[int, ...]]
"""Maps a label to the labels that it contains entirely, as a tumour contains its core."""


def combine_masks(
    masks: Iterable[tuple[int, tuple[slice, ...], Array]],
    shape: tuple[int, ...],
    labels: Labels,
    path: Path,
) -> tuple[Array, Overlaps]:
    """Merges binary masks into one label map. Each is given as (label, box, mask in that box)."""
    label_map, max_label = np.zeros(shape, np.int16), max(labels)
    values: dict[tuple[int, ...], int] = {}
    overlaps: Overlaps = {}
    for label, box, inside in masks:
        before = label_map[box][inside]
        after = np.full(max_label + len(overlaps) + 1, label, np.int16)
        for value in np.flatnonzero(np.bincount(before[before > 0])).tolist():
            if label in (present := overlaps.get(value, (value,))):
                after[value] = value
                continue
            if (
                new := values.setdefault((*present, label), max_label + len(overlaps) + 1)
            ) > MAX_VALUE:
                raise UnusableFile(path, f"has labels that overlap in over {MAX_VALUE:,} ways.")
            after[value], overlaps[new] = new, (*present, label)
        label_map[box][inside] = after[before]
    return label_map, overlaps


def values_of(labels: Collection[int], overlaps: Overlaps) -> list[int]:
    """Returns the label map values that include any of `labels`."""
    return [
        *labels,
        *(value for value, members in overlaps.items() if not {*members}.isdisjoint(labels)),
    ]


def labels_at(values: Iterable[int], overlaps: Overlaps) -> tuple[int, ...]:
    return tuple(sorted({label for value in values for label in overlaps.get(value, (value,))}))


def nested_labels(sets: Iterable[Collection[str]], labels: Labels) -> Nesting:
    """Finds nested labels: a label lies inside another if it never occurs without it.

    `sets` lists each combination of label names that occurs at some voxel.
    """
    values = {label_key(name): value for value, name in labels.items()}
    enclosing: dict[int, set[int]] = {}
    for names in sets:
        present = {values[key] for key in map(label_key, names) if key in values}
        for value in present:
            enclosing[value] = enclosing.get(value, present) & present
    within = {
        outer: tuple(
            sorted(inner for inner in enclosing if inner != outer and outer in enclosing[inner])
        )
        for outer in labels
    }
    return {outer: inner_labels for outer, inner_labels in within.items() if inner_labels}


def with_nested(label: int, nesting: Nesting) -> list[int]:
    """Returns the values of a predicted label map that make up this label."""
    return [label, *nesting.get(label, ())]


def classes_of_overlaps(
    table: Array, overlaps: Overlaps, labels: Labels, nesting: Nesting
) -> Array:
    """Extends a `class_numbers` table to overlaps, where the innermost or else last label wins."""
    depths = [-1, *(sum(value in inner for inner in nesting.values()) for value in labels)]
    extended = np.full(max([len(table) - 2, *overlaps]) + 2, IGNORED, np.int16)
    extended[: len(table) - 1] = table[:-1]
    for value, members in overlaps.items():
        extended[value] = max(table[[*members]], key=lambda number: (depths[number], number))
    return extended
