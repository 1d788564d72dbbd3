"""Turns class probabilities, from a model or a file, into the result and report of `evaluate`."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from medloom.core.console import warn
from medloom.core.errors import UserError
from medloom.data.cases import Case
from medloom.data.labels import UNCERTAIN, Classes, classes_of, label_key
from medloom.data.preprocessing.resize import resize_image
from medloom.data.reading import load_case, load_image
from medloom.data.settings import DataSettings, ImageSettings
from medloom.io.predictions import PredictionsFile
from medloom.io.volume import Array
from medloom.report.figures import (
    TILE_SIZE,
    ReportFigure,
    calibration_figure,
    case_figure,
    roc_figure,
)
from medloom.report.page import Section
from medloom.tasks.bootstrap import Estimate, intervals_of, means_of, with_interval
from medloom.tasks.classification.metrics import METRICS, Predictions
from medloom.tasks.classification.outputs import read_labels
from medloom.tasks.classification.target import ClassTarget
from medloom.tasks.results import Evaluation, Scored
from medloom.tasks.targets import select_scored_cases

ABOUT_LABEL_METRICS = (
    "With 95% confidence intervals from a bootstrap over patients. Each label is one-vs-rest, "
    "and `all` is the macro average; but multi-class accuracy is the fraction of correct cases, "
    "and balanced accuracy the mean sensitivity. Uncertain labels are left out."
)
HEADINGS = {
    "auroc": "AUROC",
    "average_precision": "Average precision",
    "balanced_accuracy": "Balanced accuracy",
    "accuracy": "Accuracy",
}
MAX_MISTAKES = 12
MAX_CONFUSION_CLASSES = 50


def scored_classes(classes: Classes, cases: Sequence[Case]) -> Classes:
    """Adds the multi-class classes that only the data has, or the metrics would be inflated."""
    known = set(map(label_key, classes.names))
    in_data = sorted({name for case in cases for name in case.source.classes})
    if known.isdisjoint(map(label_key, in_data)):
        raise UserError(
            f"the data's labels ({', '.join(in_data[:20])}) and the predictions' "
            f"({', '.join(classes.names[:20])}) have no name in common. Give them the same names."
        )
    if not classes.multi_label and any(len(classes_of(case)) != 1 for case in cases):
        raise UserError(
            "the model is multi-class, but here a case may have several labels or none. "
            "Give data with one `label` column."
        )
    if unknown := [name for name in Classes.of(cases).names if label_key(name) not in known]:
        outcome = "is not scored" if classes.multi_label else "is scored as never predicted"
        warn(
            f"the predictions have no label for {', '.join(unknown)}, which {outcome}. "
            f"Theirs are {', '.join(classes.names[:20])}."
        )
    return classes if classes.multi_label else Classes((*classes.names, *unknown), False)


def with_ground_truth(classes: Classes, probabilities: Array, cases: Sequence[Case]) -> Predictions:
    padding = [(0, 0), (0, len(classes.names) - probabilities.shape[1])]
    return Predictions(classes, np.pad(probabilities, padding), classes.truth(cases))


def summarise_labels(split: str, cases: Sequence[Case], predictions: Predictions) -> Evaluation:
    names, truth = predictions.classes.names, predictions.truth
    patients = [case.patient_key for case in cases]
    estimates = predictions.estimates(patients)
    if caveat := predictions.caveat(patients):
        warn(caveat)
    overall = {name: estimates[0][name] for name in METRICS}
    if not any(overall.values()):
        raise UserError("every label is uncertain, so no metric is defined. Check the table.")
    by_label = dict(zip(names, estimates[1:], strict=True))
    chosen, columns, rows = predictions.chosen, [f"probability/{name}" for name in names], []
    for index, case in enumerate(cases):
        row: dict[str, Any] = {"case": case.name, "patient": case.patient}
        row["true_label"] = ";".join(classes_of(case))
        row["predicted_label"] = ";".join(compress(names, chosen[index]))
        if predictions.classes.multi_label:
            row["uncertain"] = ";".join(compress(names, truth[index] == UNCERTAIN))
        rows.append(
            row | dict(zip(columns, predictions.probabilities[index].tolist(), strict=True))
        )
    return Evaluation(
        task="labels",
        split=split,
        cases=len(cases),
        metrics=means_of(overall),
        intervals=intervals_of(overall),
        labels={
            label: {name: value.mean if value else None for name, value in by_label[label].items()}
            | {"cases": count}
            for label, count in zip(names, (truth == 1).sum(0).tolist(), strict=True)
        },
        per_case=rows,
        table=score_table(predictions, estimates),
        label_intervals={label: intervals_of(metrics) for label, metrics in by_label.items()},
    )


def evaluate_predictions_file(
    file: PredictionsFile, settings: DataSettings, split: str | None
) -> Scored:
    split, checked = select_scored_cases(settings, split, ClassTarget(), None)
    cases = [entry.case for entry in checked]
    predicted, probabilities = read_labels(file, cases)
    classes = Classes(tuple(predicted), len(predicted) == 1 or Classes.of(cases).multi_label)
    predictions = with_ground_truth(scored_classes(classes, cases), probabilities, cases)
    evaluation, names = summarise_labels(split, cases, predictions), [case.name for case in cases]
    return Scored(
        evaluation,
        lambda: [
            Section("Scores", ABOUT_LABEL_METRICS, table=evaluation.table),
            *label_sections(predictions, names, lambda row: _pixels_of(cases[row])),
        ],
    )


def _pixels_of(case: Case) -> Array:
    """Reads a case for the report, where no model is there to preprocess it."""
    if case.dimensions == 3:
        return load_case(case).image.voxels
    return resize_image(load_image(case.images[0]), TILE_SIZE, ImageSettings(channels=3, white=255))


def score_table(
    predictions: Predictions, estimates: Sequence[Mapping[str, Estimate | None]]
) -> list[dict[str, str]]:
    """Returns a row of one-vs-rest metrics for each class, and then the overall row."""
    overall, *by_class = estimates
    counts = (predictions.truth == 1).sum(0).tolist()
    rows = [*zip(predictions.classes.names, counts, by_class, strict=True)]
    return [
        {"Label": name, "Cases": f"{count:,}"}
        | {heading: with_interval(metrics[metric]) for metric, heading in HEADINGS.items()}
        for name, count, metrics in [*rows, ("all", len(predictions.truth), overall)]
    ]


def label_sections(
    predictions: Predictions, names: Sequence[str], pixels_of: Callable[[int], Array]
) -> list[Section]:
    """`names` are the names of the cases, and `pixels_of` returns a preprocessed case."""
    classes, truth = predictions.classes, predictions.truth
    known = truth != UNCERTAIN
    if classes.multi_label:
        confidence, correct = predictions.probabilities[known], truth[known] == 1
    else:
        confidence, correct = predictions.probabilities.max(1), truth[predictions.chosen] == 1
    curves = [
        roc_figure(classes.names, predictions.probabilities, truth),
        calibration_figure(confidence, correct, classes.multi_label),
    ]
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
