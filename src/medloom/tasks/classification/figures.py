"""The figures of a classification report: curves, the confusion matrix and the worst mistakes."""

from collections.abc import Callable, Sequence

import numpy as np

from medloom.data.labels import UNCERTAIN
from medloom.io.volume import Array
from medloom.report.figures import ReportFigure, case_figure
from medloom.report.page import Section
from medloom.report.plots import calibration_figure, roc_figure
from medloom.tasks.classification.metrics import Predictions, reliability

MAX_MISTAKES = 12
MAX_CONFUSION_CLASSES = 50


def label_sections(
    predictions: Predictions, names: Sequence[str], pixels_of: Callable[[int], Array]
) -> list[Section]:
    """`names` are the names of the cases, and `pixels_of` returns a preprocessed case."""
    classes, truth = predictions.classes, predictions.truth
    columns = zip(classes.names, predictions.probabilities.T, truth.T, strict=True)
    bins = {name: reliability(p[y != UNCERTAIN], y[y != UNCERTAIN]) for name, p, y in columns}
    curves = [roc_figure(classes.names, predictions.probabilities, truth), calibration_figure(bins)]
    mistakes = predictions.mistakes()
    about = f"{len(mistakes):,} of {len(truth):,} cases are misclassified; most confident first."
    worst = [_mistake(predictions, n, names[n], pixels_of(n)) for n in mistakes[:MAX_MISTAKES]]
    return [
        Section("ROC curves and calibration", figures=curves),
        _confusion(predictions),
        Section("Worst mistakes", about, figures=worst, figure_rem=11),
    ]


def _confusion(predictions: Predictions) -> Section:
    names, truth, chosen = predictions.classes.names, predictions.truth, predictions.chosen
    if predictions.classes.multi_label or len(names) > MAX_CONFUSION_CLASSES:
        about = "Each label is counted one-vs-rest, without its uncertain cases."
        columns = {
            "True positives": (truth == 1) & chosen,
            "False negatives": (truth == 1) & ~chosen,
            "False positives": (truth == 0) & chosen,
            "True negatives": (truth == 0) & ~chosen,
        }
        counts = np.stack([mask.sum(0) for mask in columns.values()], axis=1)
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
    def described(mask: Array) -> str:
        labels, probabilities = predictions.classes.names, predictions.probabilities[case]
        return ", ".join(f"{labels[n]} ({probabilities[n]:.2f})" for n in np.flatnonzero(mask))

    true, chosen = described(predictions.truth[case] == 1), described(predictions.chosen[case])
    return case_figure(name, f"True: {true or 'none'}. Predicted: {chosen or 'none'}.", [pixels])
