"""The paired difference between two results on the same cases, for `evaluate --against`."""

from dataclasses import replace
from typing import Any

from medloom.core.console import warn_about_scores
from medloom.core.errors import UserError
from medloom.data.labels import label_key
from medloom.report.page import Section
from medloom.tasks.intervals import Metrics, intervals_of, with_interval
from medloom.tasks.results import LOWER_IS_BETTER, Evaluation, Scored, title_of

ABOUT = (
    "The difference is this result minus that of --against, on the same cases, with a paired 95% "
    "confidence interval over patients. A verdict is about these two models, not about the methods "
    "that trained them, and is not corrected for the number of metrics."
)


def with_differences(
    evaluation: Evaluation, scored: Scored, other: Scored, cases: int
) -> Evaluation:
    """Only the labels that both results have are compared."""
    ours, theirs = ({*map(label_key, side.evaluation.labels)} for side in (scored, other))
    if (ours or theirs) and not ours & theirs:
        raise UserError("--against predicts none of the same labels. Give another model.")
    if ours != theirs:
        warn_about_scores(
            f"the two models predict different labels, so --against compares the "
            f"{len(ours & theirs)} that they share."
        )
    first, second = (side.measure(range(cases), ours & theirs) for side in (scored, other))
    against, table = _differences(first.overall, second.overall)
    if not table:
        raise UserError("--against has no metric in common with this model. Give another.")
    baselines = {label_key(label): metrics for label, metrics in second.by_label.items()}
    label_against, label_table = {}, []
    for label, metrics in first.by_label.items():
        label_against[label], rows = _differences(metrics, baselines.get(label_key(label), {}))
        label_table += [{"Label": label} | row for row in rows]
    return replace(evaluation, against=against, label_against=label_against).with_comparison(
        Section("Paired differences", ABOUT, table),
        Section("Paired differences by label", table=label_table),
    )


def _differences(ours: Metrics, theirs: Metrics) -> tuple[dict[str, Any], list[dict[str, str]]]:
    """Returns the differences by metric, and their table."""
    against, table = {}, []
    for metric, result in ours.items():
        if result and (baseline := theirs.get(metric)):
            difference = result.minus(baseline)
            verdict = difference.verdict(higher_is_better=metric not in LOWER_IS_BETTER)
            interval = intervals_of({metric: difference}).get(metric)
            against[metric] = {
                "difference": difference.mean,
                "interval": interval,
                "verdict": verdict,
            }
            table.append(
                {"Metric": title_of(metric), "This": f"{result.mean:.3f}"}
                | {"Other": f"{baseline.mean:.3f}"}
                | {"Difference": with_interval(difference, sign="+"), "Verdict": verdict}
            )
    return against, table
