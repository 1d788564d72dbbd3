"""Labels that overlap, in one label map: each set of them that meets gets a value of its own."""

from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from medloom.data.labels import MAX_VALUE, Labels
from medloom.io.files import UnusableFile
from medloom.io.volume import Array

Overlaps = dict[int, tuple[int, ...]]
"""The labels that each such value stands for."""


def combined(
    masks: Iterable[tuple[int, tuple[slice, ...], Array]],
    shape: tuple[int, ...],
    labels: Labels,
    path: Path,
) -> tuple[Array, Overlaps]:
    """Each of `masks` is a label, a box, and where in that box the label is."""
    whole, last = np.zeros(shape, np.int16), max(labels)
    overlaps: Overlaps = {}
    for label, box, inside in masks:
        before = whole[box][inside]
        after = np.full(last + len(overlaps) + 1, label, np.int16)
        for value in np.flatnonzero(np.bincount(before[before > 0])).tolist():
            if (new := last + len(overlaps) + 1) > MAX_VALUE:
                raise UnusableFile(path, f"has labels that overlap in over {MAX_VALUE:,} ways.")
            after[value], overlaps[new] = new, (*overlaps.get(value, (value,)), label)
        whole[box][inside] = after[before]
    return whole, overlaps


def values_of(labels: Collection[int], overlaps: Overlaps) -> list[int]:
    """Those of a label map that hold any of `labels`."""
    return [*labels, *(value for value, own in overlaps.items() if not {*own}.isdisjoint(labels))]


def labels_at(values: Iterable[int], overlaps: Overlaps) -> tuple[int, ...]:
    return tuple(sorted({label for value in values for label in overlaps.get(value, (value,))}))
