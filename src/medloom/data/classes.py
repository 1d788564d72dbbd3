"""The labels that whole cases have, as one matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from medloom.data.cases import Case
from medloom.data.labels import label_key
from medloom.io.volume import Array

UNCERTAIN = -1
"""Neither taught nor scored: a −1 in a table, or a finding that the case's source lacks."""


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]
    multi_label: bool

    @classmethod
    def of(cls, cases: Sequence[Case]) -> "Classes":
        """Those that some case has. Sources merge by name."""
        sources = {case.source.path: case.source for case in cases if case.class_labels is not None}
        present = {label_key(name) for case in cases for name in classes_of(case)}
        names: dict[str, str] = {}
        for name in (name for source in sources.values() for name in source.classes):
            if label_key(name) in present:
                names.setdefault(label_key(name), name)
        return cls(tuple(names.values()), any(own.multi_label for own in sources.values()))

    def truth(self, cases: Sequence[Case]) -> Array:
        """(cases, classes) of 1, 0 and `UNCERTAIN`, which an unlabelled case is throughout."""
        columns = {label_key(name): column for column, name in enumerate(self.names)}
        truth = np.full((len(cases), len(columns)), UNCERTAIN, np.int8)
        blank_rows: dict[Path, Array] = {}
        for row, case in zip(truth, cases, strict=True):
            if case.class_labels is None:
                continue
            source = case.source
            if source.path not in blank_rows:
                rivals = not (self.multi_label or source.multi_label)
                own = set(map(label_key, source.classes))
                blank_rows[source.path] = np.array(
                    [0 if rivals or key in own else UNCERTAIN for key in columns]
                )
            row[:] = blank_rows[source.path]
            for name, mark in case.class_labels.items():
                if (column := columns.get(label_key(name))) is not None:
                    row[column] = mark
        return truth


def classes_of(case: Case) -> list[str]:
    return [name for name, mark in (case.class_labels or {}).items() if mark == 1]
