"""The labels that whole cases have, as one matrix."""

from collections.abc import Sequence
from dataclasses import dataclass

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
        sources = {case.source.path: case.source for case in cases if case.marks is not None}
        present = {label_key(name) for case in cases for name in present_in(case)}
        names: dict[str, str] = {}
        for name in (name for source in sources.values() for name in source.classes):
            if label_key(name) in present:
                names.setdefault(label_key(name), name)
        return cls(tuple(names.values()), any(own.multi_label for own in sources.values()))

    def truth(self, cases: Sequence[Case]) -> Array:
        """(cases, classes) of 1, 0 and `UNCERTAIN`, which an unlabelled case is throughout."""
        columns = {label_key(name): column for column, name in enumerate(self.names)}
        truth = np.full((len(cases), len(columns)), UNCERTAIN, np.int8)
        for row, case in zip(truth, cases, strict=True):
            if case.marks is None:
                continue
            rivals = not (self.multi_label or case.source.multi_label)
            absent = dict.fromkeys(self.names if rivals else case.source.classes, 0)
            for name, mark in (*absent.items(), *case.marks.items()):
                if (column := columns.get(label_key(name))) is not None:
                    row[column] = mark
        return truth


def present_in(case: Case) -> list[str]:
    return [name for name, mark in (case.marks or {}).items() if mark == 1]
