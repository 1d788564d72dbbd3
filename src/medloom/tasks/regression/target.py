"""The ground truth of regression: a number for each case."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from medloom.core.errors import UserError
from medloom.data.cases import Case, Discovered, Problem
from medloom.data.checks import CheckedCase
from medloom.data.labels import Classes, Labels, as_number, classes_of
from medloom.data.training_data import TrainingData
from medloom.io.model_folder import ModelInfo
from medloom.io.tables import MISSING, column_key
from medloom.io.volume import Array
from medloom.tasks.targets import Target

VALUE = "value"


class ValueTarget(Target):
    noun, kind = "a value", "values"
    missing = (
        "no scan has a value. Give a table with a `value` column, or name another column of "
        "numbers with --set data.columns.label=NAME."
    )

    def is_in(self, case: Case) -> bool:
        return case.value is not None

    def read(self, discovered: Discovered) -> Discovered:
        """A case's label is its value if it is a number. Otherwise its column `value` is."""
        cases, problems = [], [*discovered.problems]
        texts = [_text_of(case) for case in discovered.cases]
        if not any(as_number(text) is not None for text in texts):
            raise UserError(self.missing)
        for case, text in zip(discovered.cases, texts, strict=True):
            if (value := as_number(text)) is None and text:
                message = f"has the value {text!r}. Write a plain number, such as 1200 or 1.2."
                problems.append(Problem(case.place, "error", message))
            cases.append(replace(case, value=value, class_labels=None))
        return Discovered(cases, problems)

    def labels(self, train: Sequence[CheckedCase], all_cases: Sequence[Case]) -> Labels:
        values = values_of([checked.case for checked in train])
        if not np.ptp(values):
            raise UserError(
                f"every training case has the value {values[0]:g}, so there is nothing to learn. "
                "Name another column with --set data.columns.label=NAME."
            )
        return {0: VALUE}

    def identity(
        self, train: Sequence[CheckedCase], labels: Labels, classes: Classes
    ) -> list[object]:
        return [[checked.case.value for checked in train]]

    def summary(self, data: TrainingData[Any], info: ModelInfo) -> dict[str, str]:
        values = values_of([cached.checked.case for cached in data.train])
        spread = f"mean {values.mean():.4g}, standard deviation {values.std():.4g}"
        return {"values": f"{values.min():g} to {values.max():g}; {spread}"}


def _text_of(case: Case) -> str:
    label = "" if case.source.multi_label else "".join(classes_of(case))
    cells = (cell for heading, cell in (case.columns or {}).items() if column_key(heading) == VALUE)
    text = label if as_number(label) is not None else next(cells, label)
    return "" if text.lower() in MISSING else text


def values_of(cases: Sequence[Case]) -> Array:
    return np.array([math.nan if case.value is None else case.value for case in cases])
