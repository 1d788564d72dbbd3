"""From each mask's scores to the result of `evaluate`."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from medloom.commands.evaluation import Evaluation
from medloom.core.errors import UserError
from medloom.data.checks import CheckedCase
from medloom.io.files import pretty_path
from medloom.tasks.intervals import Estimate, estimate, with_interval
from medloom.tasks.mask_metrics import mean_of_defined

HEADINGS = {"dice": "Dice", "nsd": "Surface Dice", "hd95": "HD95, mm"}


@dataclass(frozen=True)
class ScoredCase:
    checked: CheckedCase
    by_label: dict[str, dict[str, float]]
    diagonal_mm: float
    unscored: Sequence[str]
    """The case's labels that the predictions lack."""

    @property
    def dice(self) -> float:
        return mean_of_defined(scores["dice"] for scores in self.by_label.values())


def summarise_masks(split: str, scored: Sequence[ScoredCase]) -> Evaluation:
    """Of all the cases and, where they come from several data sets, of each."""
    overall, sources = _summarise(split, scored), [own.checked.case.source for own in scored]
    names = {own.key: own.name for own in sources}
    if len(names) == 1:
        return overall
    if len({*names.values()}) < len(names):
        names = {key: f"{name} ({pretty_path(key[0])})" for key, name in names.items()}
    groups = defaultdict(list)
    for case, source in zip(scored, sources, strict=True):
        groups[names[source.key]].append(case)
    each = {
        name: _summarise(split, own)
        for name, own in groups.items()
        if not all(math.isnan(case.dice) for case in own)
    }
    return replace(
        overall,
        data_sets={
            name: {key: getattr(own, key) for key in ("cases", "metrics", "intervals", "labels")}
            for name, own in each.items()
        },
        per_case=[{"data_set": name} | row for name, own in groups.items() for row in _rows(own)],
        table=[{"Data set": name} | row for name, own in each.items() for row in own.table]
        + [{"Data set": "all"} | overall.table[-1]],
    )


def _rows(scored: Sequence[ScoredCase]) -> list[dict[str, Any]]:
    return [
        {"case": own.checked.case.name, "patient": own.checked.case.patient, "label": label}
        | scores
        for own in scored
        for label, scores in own.by_label.items()
    ]


def _summarise(split: str, scored: Sequence[ScoredCase]) -> Evaluation:
    labels = list({label: None for case in scored for label in case.by_label})
    patients = [case.checked.case.patient_key for case in scored]
    is_single_slice = scored[0].checked.case.dimensions == 2
    true_size, found_size = (
        f"{own}_{'pixels' if is_single_slice else 'ml'}" for own in ("true", "found")
    )
    values = {  # each (cases, labels)
        name: np.array(
            [
                [case.by_label.get(label, {}).get(name, math.nan) for label in labels]
                for case in scored
            ]
        )
        for name in (*HEADINGS, true_size, found_size)
    }
    counts = {
        "cases": np.isfinite(values["dice"]),
        "missed": (values[true_size] > 0) & (values[found_size] == 0),
        "falsely_found": (values[true_size] == 0) & (values[found_size] > 0),
    }
    if not counts["cases"].any():
        raise UserError(
            "every true mask and every prediction is empty, so no score is defined. "
            "Check the masks."
        )

    def means(columns: slice) -> dict[str, Any]:
        return {name: estimate(values[name][:, columns], patients) for name in HEADINGS}

    def totals(columns: slice) -> dict[str, int]:
        return {name: int(marks[:, columns].any(1).sum()) for name, marks in counts.items()}

    by_label, table = {}, []
    for index, label in enumerate(labels):
        own, cases = means(slice(index, index + 1)), totals(slice(index, index + 1))
        by_label[label] = {name: mean and mean.mean for name, mean in own.items()} | cases
        table.append(_table_row(label, own, cases))
    overall = means(slice(None))
    table.append(_table_row("mean", overall, totals(slice(None))))
    if is_single_slice:
        table = [
            {key.replace(", mm", ", pixels"): own for key, own in row.items()} for row in table
        ]
    worst = {"hd95": max(case.diagonal_mm for case in scored)}
    return Evaluation(
        task="masks",
        split=split,
        cases=len(scored),
        metrics={name: mean.mean for name, mean in overall.items()},
        intervals={
            name: mean.interval or (0.0, worst.get(name, 1.0)) for name, mean in overall.items()
        },
        labels=by_label,
        per_case=_rows(scored),
        table=table,
    )


def _table_row(
    label: str, means: dict[str, Estimate | None], cases: dict[str, int]
) -> dict[str, str]:
    row = {"Label": label}
    for name, mean in means.items():
        row[HEADINGS[name]] = with_interval(mean, decimals=2 if name == "hd95" else 3)
    return row | {name.replace("_", " ").capitalize(): str(count) for name, count in cases.items()}
