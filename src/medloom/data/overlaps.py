"""Labels that overlap, in one label map: each set of them that meets gets a value of its own."""

from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from medloom.data.labels import IGNORED, MAX_VALUE, Labels, label_key
from medloom.io.files import UnusableFile
from medloom.io.volume import Array

Overlaps = dict[int, tuple[int, ...]]
"""The labels that each such value stands for."""

Nesting = dict[int, tuple[int, ...]]
"""The labels that lie wholly within each label, as a tumour's core lies within the tumour."""


def combined(
    masks: Iterable[tuple[int, tuple[slice, ...], Array]],
    shape: tuple[int, ...],
    labels: Labels,
    path: Path,
) -> tuple[Array, Overlaps]:
    """Each of `masks` is a label, a box, and where in that box the label is."""
    whole, last = np.zeros(shape, np.int16), max(labels)
    values: dict[tuple[int, ...], int] = {}
    overlaps: Overlaps = {}
    for label, box, inside in masks:
        before = whole[box][inside]
        after = np.full(last + len(overlaps) + 1, label, np.int16)
        for value in np.flatnonzero(np.bincount(before[before > 0])).tolist():
            if label in (present := overlaps.get(value, (value,))):
                after[value] = value
                continue
            if (new := values.setdefault((*present, label), last + len(overlaps) + 1)) > MAX_VALUE:
                raise UnusableFile(path, f"has labels that overlap in over {MAX_VALUE:,} ways.")
            after[value], overlaps[new] = new, (*present, label)
        whole[box][inside] = after[before]
    return whole, overlaps


def values_of(labels: Collection[int], overlaps: Overlaps) -> list[int]:
    """Those of a label map that hold any of `labels`."""
    return [*labels, *(value for value, own in overlaps.items() if not {*own}.isdisjoint(labels))]


def labels_at(values: Iterable[int], overlaps: Overlaps) -> tuple[int, ...]:
    return tuple(sorted({label for value in values for label in overlaps.get(value, (value,))}))


def nested_labels(sets: Iterable[Collection[str]], labels: Labels) -> Nesting:
    """`sets` has the names that meet at some voxel. One that is never without another is in it."""
    values = {label_key(name): value for value, name in labels.items()}
    around: dict[int, set[int]] = {}
    for names in sets:
        own = {values[key] for key in map(label_key, names) if key in values}
        for value in own:
            around[value] = around.get(value, own) & own
    within = {
        outer: tuple(sorted(own for own in around if own != outer and outer in around[own]))
        for outer in labels
    }
    return {outer: own for outer, own in within.items() if own}


def with_nested(label: int, nesting: Nesting) -> list[int]:
    """The values of a predicted label map that make up this label."""
    return [label, *nesting.get(label, ())]


def classes_of_overlaps(
    table: Array, overlaps: Overlaps, labels: Labels, nesting: Nesting
) -> Array:
    """`table` of `class_numbers`, extended: where labels meet, the innermost or last counts."""
    depths = [-1, *(sum(value in own for own in nesting.values()) for value in labels)]
    extended = np.full(max([len(table) - 2, *overlaps]) + 2, IGNORED, np.int16)
    extended[: len(table) - 1] = table[:-1]
    for value, own in overlaps.items():
        extended[value] = max(table[[*own]], key=lambda number: (depths[number], number))
    return extended
