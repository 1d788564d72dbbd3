"""Aggregates per-case segmentation metrics into the result and the report of `evaluate`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from medloom.core.console import warn
from medloom.core.errors import UserError
from medloom.data.cases import Case
from medloom.io.files import pretty_path
from medloom.report.figures import best_median_worst
from medloom.report.page import Section
from medloom.tasks.bootstrap import estimate, intervals_of, means_of, with_interval
from medloom.tasks.results import Evaluation
from medloom.tasks.segmentation.metrics import CaseScores, MatchedMasks, metric_by_label
from medloom.tasks.segmentation.overlay import overlay

HEADINGS = {"dice": "Dice", "nsd": "Surface Dice", "hd95": "HD95, mm"}
COUNT_HEADINGS = {"cases": "Cases", "missed": "Missed", "falsely_found": "False positive"}


def summarise_masks(split: str, cases: Sequence[Case], scores: Sequence[CaseScores]) -> Evaluation:
    """Summarises all the cases and, where they come from several data sets, each of those."""
    if unscored := sorted({label for case in scores for label in case.unscored}):
        warn(f"the predictions have no label for {', '.join(unscored)}, which is not scored.")
    overall, names = _summarise(split, cases, scores), {c.source.key: c.source.name for c in cases}
    if len(names) == 1:
        return overall
    if len({*names.values()}) < len(names):
        names = {key: f"{name} ({pretty_path(key[0])})" for key, name in names.items()}
    rows, data_sets = [], {}
    for key, name in names.items():
        keep = [case.source.key == key for case in cases]
        part = [*compress(cases, keep)], [*compress(scores, keep)]
        rows += [{"data_set": name} | row for row in _rows(*part)]
        if not all(math.isnan(case.dice) for case in part[1]):
            data_sets[name] = _summarise(split, *part)
    return replace(
        overall,
        data_sets={
            name: {key: getattr(part, key) for key in ("cases", "metrics", "intervals", "labels")}
            for name, part in data_sets.items()
        },
        per_case=rows,
        table=[{"Data set": name} | row for name, part in data_sets.items() for row in part.table]
        + [{"Data set": "all"} | overall.table[-1]],
    )


def _rows(cases: Sequence[Case], scores: Sequence[CaseScores]) -> list[dict[str, Any]]:
    return [
        {"case": case.name, "patient": case.patient, "label": label} | metrics
        for case, scored in zip(cases, scores, strict=True)
        for label, metrics in scored.by_label.items()
    ]


def _summarise(split: str, cases: Sequence[Case], scores: Sequence[CaseScores]) -> Evaluation:
    if all(math.isnan(case.dice) for case in scores):
        raise UserError(
            "every mask and every prediction is empty, so no metric is defined. Check the masks."
        )
    patients, is_2d = [case.patient_key for case in cases], cases[0].dimensions == 2
    computed = next(metrics for case in scores for metrics in case.by_label.values())
    values = {  # each is (cases, labels)
        name: np.stack([*metric_by_label(scores, name).values()], axis=1) for name in computed
    }
    unit = "pixels" if is_2d else "ml"
    true, predicted = values[f"true_{unit}"], values[f"found_{unit}"]
    counted_cases = {
        "cases": np.isfinite(values["dice"]),
        "missed": (true > 0) & (predicted == 0),
        "falsely_found": (true == 0) & (predicted > 0),
    }
    table = []

    def add_row(label: str, columns: slice) -> tuple[dict[str, Any], dict[str, int]]:
        names = (name for name in HEADINGS if name in values)
        means = {name: estimate(values[name][:, columns], patients) for name in names}
        counts = {name: int(mask[:, columns].any(1).sum()) for name, mask in counted_cases.items()}
        row = {"Label": label}
        for name, mean in means.items():
            heading = HEADINGS[name].replace("mm", "pixels" if is_2d else "mm")
            row[heading] = with_interval(mean, decimals=2 if name == "hd95" else 3)
        table.append(row | {COUNT_HEADINGS[name]: str(count) for name, count in counts.items()})
        return means, counts

    by_label = {}
    for index, label in enumerate(metric_by_label(scores, "dice")):
        means, counts = add_row(label, slice(index, index + 1))
        by_label[label] = {name: mean and mean.mean for name, mean in means.items()} | counts
    overall, _ = add_row("mean", slice(None))
    intervals = intervals_of(overall)
    if "hd95" in overall and not overall["hd95"].interval:
        intervals["hd95"] = 0.0, max(case.diagonal_mm for case in scores)
    rows = _rows(cases, scores)
    return Evaluation(
        "masks", split, len(cases), means_of(overall), intervals, by_label, rows, table
    )


def mask_table(evaluation: Evaluation, tolerance_mm: float | None) -> Section:
    unit = "pixels" if "true_pixels" in evaluation.per_case[0] else "mm"
    about = (
        "Means on each scan's original grid, with 95% confidence intervals from a bootstrap over "
        f"patients. The tolerance of the surface Dice is {tolerance_mm or 0:g} {unit}. A structure "
        "that is missed, or predicted where there is none, gets the worst value of each metric. "
        "One that is absent from both masks is not counted."
    )
    return Section("Scores", about, table=evaluation.table)


def mask_figures(
    cases: Sequence[Case], scores: Sequence[CaseScores], match: Callable[[Case], MatchedMasks]
) -> list[Section]:
    """Shows the best, the median and the worst case, which `match` predicts again."""
    figures = [
        overlay(f"{rank}, Dice {scores[row].dice:.3f}: {cases[row].name}", match(cases[row]))
        for rank, row in best_median_worst({n: case.dice for n, case in enumerate(scores)}).items()
    ]
    by_case = [
        {key: f"{value:.3f}" if isinstance(value, float) else value for key, value in row.items()}
        for row in _rows(cases, scores)
    ]
    return [Section("Cases", figures=figures), Section("Every case", table=by_case, folded=True)]
