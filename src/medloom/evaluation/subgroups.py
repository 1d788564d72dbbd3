"""Divides the scored cases into subgroups by a column of their table, for `evaluate --by`."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from medloom.core.errors import UserError, did_you_mean
from medloom.data.cases import Case
from medloom.data.labels import as_number, label_key
from medloom.io.tables import MISSING, column_key
from medloom.report.page import Section
from medloom.tasks.results import Evaluation, Scored, cells_of, summary_of

MAX_GROUPS = 200
MAX_UNBANDED = 10
"""A numeric column with more distinct values is divided into bands."""
BANDS = 5
BLANK = "(missing)"
SHOWN = (
    *("auroc", "sensitivity", "specificity", "ece", "recall_at_10"),
    *("dice", "nsd", "hd95_detected", "lesion_f1"),
    *("mae", "r2", "kappa"),
)
ABOUT = (
    "Each subgroup is scored alone, and its macro averages leave out the labels that it lacks. "
    "Among many subgroups, some differ by chance."
)

Groups = dict[str, list[int]]
"""The rows of the cases that have each value."""


def subgroups(cases: Sequence[Case], requests: Sequence[str]) -> dict[str, Groups]:
    """A request is `COLUMN`, `COLUMN:40,60` with the limits of its bands, or `COLUMN:values`."""
    headings = {column_key(heading): heading for case in cases for heading in case.columns or ()}
    result = {}
    for request in requests:
        column, _, bands = request.rpartition(":")
        if column_key(request) in headings or not column:
            column, bands = request, ""
        if (key := column_key(column)) not in headings:
            hint = did_you_mean(column, headings.values()) or "Give a table with that column."
            raise UserError(f"--by {request}: the data has no column {column}. {hint}")
        groups = _groups([_cell(case, key) for case in cases], bands, request)
        result[request if column in result else column] = groups
        if len(groups) > MAX_GROUPS:
            raise UserError(
                f"--by {request} gives {len(groups):,} subgroups, and at most {MAX_GROUPS} are "
                "scored. Choose a column with fewer values."
            )
    return result


def _cell(case: Case, key: str) -> str:
    cells = (cell for heading, cell in (case.columns or {}).items() if column_key(heading) == key)
    return "" if (cell := next(cells, "")).lower() in MISSING else cell


def _groups(cells: Sequence[str], bands: str, request: str) -> Groups:
    numbers = {cell: number for cell in {*cells} if (number := as_number(cell)) is not None}
    # A few cells of text, such as "unknown" or ">89", do not make a column of ages nominal.
    is_continuous = len({*numbers.values()}) > max(MAX_UNBANDED, len({*cells}) / 2)
    limits: list[float] = []
    if bands not in ("", "values"):
        parts = [*map(as_number, bands.split(","))]
        if None in parts or not numbers:
            raise UserError(
                f"--by {request} needs a numeric column and numeric limits, as in --by age:40,60."
            )
        limits = sorted({part for part in parts if part is not None})
    elif is_continuous and not bands:
        limits = _round_limits(min(numbers.values()), max(numbers.values()))
    names = _band_names(limits)
    # The keys sort numbers first, then text, then missing cells.
    rows: dict[tuple[int, float, str], list[int]] = defaultdict(list)
    for row, cell in enumerate(cells):
        if cell in numbers:
            position = bisect_right(limits, numbers[cell]) if limits else numbers[cell]
            rows[0, position, ""].append(row)
        else:
            rows[1 if cell else 2, 0, label_key(cell)].append(row)
    return {
        names[int(band)] if limits and not kind else cells[members[0]] or BLANK: members
        for (kind, band, _), members in sorted(rows.items())
    }


def _round_limits(low: float, high: float) -> list[float]:
    """Returns multiples of 1, 2 or 5 times a power of ten, which make about `BANDS` bands."""
    power = 10 ** math.floor(math.log10((high - low) / BANDS))
    width = next(n * power for n in (1, 2, 5, 10) if n * power * BANDS >= high - low)
    steps = range(math.floor(low / width) + 1, math.floor(high / width) + 1)
    return [round(step * width, 12) for step in steps]


def _band_names(limits: Sequence[float]) -> list[str]:
    if not (texts := [f"{limit:.12g}" for limit in limits]):
        return []
    between = (f"{low} to under {high}" for low, high in pairwise(texts))
    return [f"under {texts[0]}", *between, f"{texts[-1]} or more"]


def with_subgroups(
    evaluation: Evaluation, scored: Scored, by_column: Mapping[str, Groups]
) -> Evaluation:
    if not by_column:
        return evaluation
    labels, table, label_table = {*map(label_key, evaluation.labels)}, [], []
    groups: dict[str, Any] = defaultdict(dict)
    label_groups: dict[str, Any] = defaultdict(lambda: {column: {} for column in by_column})
    shown = [name for name in SHOWN if name in evaluation.metrics]
    for column, rows_by_value in by_column.items():
        for value, rows in rows_by_value.items():
            overall, by_label = scored.measure(rows, labels)
            row = {"Column": column, "Value": value, "Cases": f"{len(rows):,}"}
            groups[column][value] = summary_of(len(rows), overall)
            table.append(row | cells_of(dict.fromkeys(shown) | overall, shown))
            for label, metrics in by_label.items():
                label_groups[label][column][value] = summary_of(len(rows), metrics)
                label_table.append(row | {"Label": label} | cells_of(metrics, shown))
    return replace(evaluation, groups={**groups}, label_groups={**label_groups}).with_comparison(
        Section("Subgroups", ABOUT, table), Section("Subgroups by label", table=label_table)
    )
