"""Turns per-case segmentation metrics into the result and the report of `evaluate`."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import compress, zip_longest
from typing import Any

from medloom.core.console import warn_about_scores
from medloom.core.errors import UserError
from medloom.data.cases import Case
from medloom.data.labels import label_key
from medloom.data.layouts.paths import is_prediction
from medloom.io.files import pretty_path
from medloom.report.figures import best_median_worst, colours_of
from medloom.report.page import Section
from medloom.report.plots import MAX_CURVES, bland_altman_figure
from medloom.tasks.intervals import Metrics, intervals_of, with_interval
from medloom.tasks.results import (
    Evaluation,
    Measure,
    Measured,
    cells_of,
    summary_of,
    title_of,
    warn_of_few_patients,
)
from medloom.tasks.segmentation.metrics import CaseScores, MatchedMasks
from medloom.tasks.segmentation.overlay import overlay
from medloom.tasks.segmentation.summary import MaskSummary

COUNT_HEADINGS = {"cases": "Cases", "missed": "Missed", "falsely_found": "False positive"}
FURTHER = ("iou", "lesion_f1", "lesion_sensitivity", "false_positives_per_scan")
AGREEMENT = ("Bias", "Lower limit", "Upper limit")
ABOUT_LESIONS = (
    "A lesion is a connected component. True and predicted lesions are matched one to one if their "
    "IoU is at least 0.1, and counted over all the scans. `mean` averages the labels."
)
ABOUT_AGREEMENT = (
    "The mean of the predicted minus the true size, in {}, with Bland and Altman's 95% limits of "
    "agreement."
)


def summarise_masks(split: str, cases: Sequence[Case], scores: Sequence[CaseScores]) -> Evaluation:
    """Summarises all the cases and, where they come from several data sets, each of those."""
    if unscored := sorted({label for case in scores for label in case.unscored}):
        warn_about_scores(
            f"the predictions have no label for {', '.join(unscored)}, which is not scored."
        )
    # A run's validation may score only a few of its cases, and has no surface metrics.
    if any("hd95" in metrics for case in scores for metrics in case.by_label.values()):
        warn_of_few_patients(cases)
    if corrected := [pretty_path(c.mask) for c in cases if c.mask and is_prediction(c.mask)]:
        warn_about_scores(
            f"the ground truth of {len(corrected):,} of these {len(cases):,} cases began as a "
            "prediction, which flatters the model that made it.",
            corrected,
        )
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
    summary = MaskSummary(cases, scores)
    overall, *by_label = summary.metrics
    hd95 = f"HD95, {'mm' if summary.unit == 'ml' else 'pixels'}"

    def counts(columns: slice) -> dict[str, int]:
        masks = summary.counted_cases.items()
        return {name: int(mask[:, columns].any(1).sum()) for name, mask in masks}

    def row(label: str, metrics: Metrics, columns: slice) -> dict[str, str]:
        cells = {"Label": label} | cells_of(metrics, ("dice", "nsd"))
        if "hd95_detected" in metrics:
            cells[hd95] = with_interval(metrics["hd95_detected"], decimals=2)
        return cells | {COUNT_HEADINGS[name]: str(n) for name, n in counts(columns).items()}

    labels: dict[str, dict[str, float | None]] = {}
    table = []
    for n, (label, metrics) in enumerate(zip(summary.labels, by_label, strict=True)):
        labels[label] = {name: value.mean if value else None for name, value in metrics.items()}
        labels[label] |= {f"median_{name}": q[1] for name, q in summary.quartiles(n).items()}
        labels[label] |= summary.volume_agreement(n) | counts(slice(n, n + 1))
        table.append(row(label, metrics, slice(n, n + 1)))
    return Evaluation(
        task="masks",
        split=split,
        **summary_of(len(cases), overall),
        labels=labels,
        per_case=_rows(cases, scores),
        table=[*table, row("mean", overall, slice(None))],
        label_intervals=dict(zip(labels, map(intervals_of, by_label), strict=True)),
        details=_details(summary) if "hd95" in overall else [],
    )


def _details(summary: MaskSummary) -> list[Section]:
    overall, *by_label = summary.metrics
    rows = zip([*summary.labels, "mean"], [*by_label, overall], strict=True)
    further = [{"Label": label} | cells_of(metrics, FURTHER) for label, metrics in rows]
    medians, volumes = [], []
    for column, label in enumerate(summary.labels):
        quartiles, agreement = summary.quartiles(column), summary.volume_agreement(column)
        medians.append({"Label": label})
        for name in ("dice", "iou", "nsd", "hd95_detected"):
            text = "{1:.3f} ({0:.3f} to {2:.3f})" if name in quartiles else "undefined"
            medians[-1][title_of(name)] = text.format(*quartiles.get(name, ()))
        cells = (f"{value:+,.2f}" for value in agreement.values())
        volumes.append({"Label": label} | dict(zip_longest(AGREEMENT, cells, fillvalue="")))
    unit = "mL" if summary.unit == "ml" else "pixels"
    return [
        Section("Overlap and lesion detection", ABOUT_LESIONS, further),
        Section("Medians", "The median over the cases, with the interquartile range.", medians),
        Section("Volume agreement", ABOUT_AGREEMENT.format(unit), volumes),
    ]


def mask_tables(evaluation: Evaluation, tolerance_mm: float | None) -> list[Section]:
    unit = "pixels" if "true_pixels" in evaluation.per_case[0] else "mm"
    about = (
        "Means on each scan's original grid, with 95% confidence intervals over patients. The "
        f"tolerance of the surface Dice is {tolerance_mm or 0:g} {unit}. A structure that is "
        "missed, or predicted where there is none, has a Dice and a surface Dice of 0, and is "
        "counted apart from HD95. One that is absent from both masks is not counted. HD95 is the "
        "larger of the two directed 95th percentiles of the distances between boundary voxels."
    )
    return [Section("Scores", about, table=evaluation.table), *evaluation.details]


def measure_masks(cases: Sequence[Case], scores: Sequence[CaseScores]) -> Measure:
    def measure(rows: Sequence[int], labels: Collection[str]) -> Measured:
        summary = MaskSummary([cases[row] for row in rows], [scores[row] for row in rows], labels)
        overall, *by_label = summary.metrics
        return Measured(overall, dict(zip(summary.labels, by_label, strict=True)))

    return measure


def mask_figures(
    cases: Sequence[Case],
    scores: Sequence[CaseScores],
    match: Callable[[Case, CaseScores], MatchedMasks],
    labels: Sequence[str],
) -> list[Section]:
    """Shows the best, the median and the worst case, whose masks `match` returns.

    The order of `labels` gives each its colour.
    """
    summary = MaskSummary(cases, scores)
    names = {label_key(name): name for name in (*labels, *summary.labels)}
    labels, colours = [*names.values()], colours_of(names)
    figures = [
        overlay(
            f"{rank}, Dice {scores[n].dice:.3f}: {cases[n].name}",
            match(cases[n], scores[n]),
            labels,
        )
        for rank, n in best_median_worst({n: case.dice for n, case in enumerate(scores)}).items()
    ]
    sections, unit = [Section("Cases", figures=figures)], "mL" if summary.unit == "ml" else "pixels"
    # Validation works on the preprocessed grid, so it reports no volumes.
    if "hd95" in summary.values and len(cases) > 2:
        plots = [
            bland_altman_figure(
                label,
                colours[label_key(label)],
                *summary.paired_sizes(column),
                [*summary.volume_agreement(column).values()],
                unit,
            )
            for column, label in enumerate(summary.labels[:MAX_CURVES])
        ]
        sections.append(Section("Bland-Altman plots", figures=plots, figure_rem=16))
    by_case = [
        {key: f"{value:.3f}" if isinstance(value, float) else value for key, value in row.items()}
        for row in _rows(cases, scores)
    ]
    return [*sections, Section("Every case", table=by_case, folded=True)]
