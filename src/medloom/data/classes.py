"""Image-level class labels, and their ground-truth matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from medloom.data.cases import Case
from medloom.data.labels import label_key
from medloom.io.volume import Array

UNCERTAIN = -1
"""Marks a label that losses and metrics skip: a −1 in a table, or a class that a source lacks."""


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
