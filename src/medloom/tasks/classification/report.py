"""Predicted labels as tables and pictures, the same for a run and for an evaluation."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from medloom.data.classes import UNCERTAIN
from medloom.io.volume import Array
from medloom.report.figures import ReportFigure
from medloom.report.label_figures import calibration_figure, case_figure, roc_figure
from medloom.report.page import Section
from medloom.tasks.bootstrap import Estimate, with_interval
from medloom.tasks.classification.metrics import Predictions

ABOUT_LABEL_METRICS = (
    "With 95% intervals from a bootstrap over patients. A label's row scores it against the rest, "
    "and `all` is their mean; but for rival classes its accuracy is the share of cases that are "
    "right, and its balanced accuracy the mean sensitivity. Uncertain labels are left out."
)
HEADINGS = {
    "auroc": "AUROC",
    "average_precision": "Average precision",
    "balanced_accuracy": "Balanced accuracy",
    "accuracy": "Accuracy",
}
MOST_MISTAKES = 12
MOST_CONFUSED = 50


def score_table(
    predictions: Predictions, estimates: Sequence[Mapping[str, Estimate | None]]
) -> list[dict[str, str]]:
    """A row for each class against the rest, then one for the whole."""
    whole, *by_class = estimates
    counts = (predictions.truth == 1).sum(0).tolist()
    rows = [*zip(predictions.classes.names, counts, by_class, strict=True)]
    return [
        {"Label": name, "Cases": f"{count:,}"}
        | {heading: with_interval(own[metric]) for metric, heading in HEADINGS.items()}
        for name, count, own in [*rows, ("all", len(predictions.truth), whole)]
    ]


def label_sections(
    predictions: Predictions, names: Sequence[str], pixels_of: Callable[[int], Array]
) -> list[Section]:
    """`names` are the cases'; `pixels_of` gives one as its network sees it."""
    classes, truth = predictions.classes, predictions.truth
    known = truth != UNCERTAIN
    if classes.multi_label:
        confidence, right = predictions.probabilities[known], truth[known] == 1
    else:
        confidence, right = predictions.probabilities.max(1), truth[predictions.chosen] == 1
    curves = [
        roc_figure(classes.names, predictions.probabilities, truth),
        calibration_figure(confidence, right, classes.multi_label),
    ]
    mistakes = predictions.mistakes()
    about = (
        f"{len(mistakes):,} of {len(truth):,} cases have a wrong label. The most confident first."
    )
    worst = [
        _mistake(predictions, case, names[case], pixels_of(case))
        for case in mistakes[:MOST_MISTAKES]
    ]
    return [
        Section("ROC curves and calibration", figures=curves),
        _confusion(predictions),
        Section("Worst mistakes", about, figures=worst, figure_rem=11),
    ]


def _confusion(predictions: Predictions) -> Section:
    names, truth, chosen = predictions.classes.names, predictions.truth, predictions.chosen
    if predictions.classes.multi_label or len(names) > MOST_CONFUSED:
        about = "Each label by itself, without its uncertain cases."
        columns = {
            "Found": (truth == 1) & chosen,
            "Missed": (truth == 1) & ~chosen,
            "Falsely found": (truth == 0) & chosen,
            "Rightly absent": (truth == 0) & ~chosen,
        }
        counts = np.stack([marks.sum(0) for marks in columns.values()], axis=1)
        headings: Sequence[str] = [*columns]
    else:
        about = "A row is a true class, and a column a predicted one."
        counts, headings = (truth == 1).T.astype(int) @ chosen, names
    table = [
        {"": name} | dict(zip(headings, map(str, row), strict=True))
        for name, row in zip(names, counts.tolist(), strict=True)
    ]
    return Section("Confusion matrix", about, table=table)


def _mistake(predictions: Predictions, case: int, name: str, pixels: Array) -> ReportFigure:
    def described(marks: Array) -> str:
        labels, probabilities = predictions.classes.names, predictions.probabilities[case]
        return ", ".join(f"{labels[n]} ({probabilities[n]:.2f})" for n in np.flatnonzero(marks))

    true, chosen = described(predictions.truth[case] == 1), described(predictions.chosen[case])
    return case_figure(name, f"True: {true or 'none'}. Predicted: {chosen or 'none'}.", [pixels])
