"""The paired difference between two results on the same cases, for `evaluate --against`."""

from dataclasses import replace

from medloom.core.console import warn_about_scores
from medloom.core.errors import UserError
from medloom.data.labels import label_key
from medloom.report.page import Section
from medloom.tasks.intervals import intervals_of, with_interval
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
    against: dict[str, dict[str, object]] = {}
    table = []
    for metric, result in first.items():
        if result and (baseline := second.get(metric)):
            difference = result.minus(baseline)
            verdict = difference.verdict(higher_is_better=metric not in LOWER_IS_BETTER)
            interval = intervals_of({metric: difference}).get(metric)
            against[metric] = {"difference": difference.mean, "interval": interval}
            against[metric]["verdict"] = verdict
            table.append(
                {"Metric": title_of(metric), "This": f"{result.mean:.3f}"}
                | {"Other": f"{baseline.mean:.3f}"}
                | {"Difference": with_interval(difference, sign="+"), "Verdict": verdict}
            )
    if not table:
        raise UserError("--against has no metric in common with this model. Give another.")
    section = Section("Paired differences", ABOUT, table)
    return replace(evaluation, against=against, comparisons=[*evaluation.comparisons, section])
