"""Turns class probabilities into the result and the report of `evaluate`."""

from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any

import numpy as np

from medloom.core.console import warn_about_scores
from medloom.core.errors import UserError
from medloom.data.cases import Case
from medloom.data.labels import UNCERTAIN, Classes, classes_of, label_key
from medloom.io.volume import Array
from medloom.report.page import Section
from medloom.tasks.classification.calibration import FOLDS, cross_fitted
from medloom.tasks.classification.metrics import Predictions, few_of, scorable
from medloom.tasks.intervals import Metrics, Patients, intervals_of, means_of
from medloom.tasks.leaks import fitted_on_message
from medloom.tasks.results import Evaluation, Measure, Measured, cells_of, summary_of, title_of

MAIN = ("auroc", "average_precision", "balanced_accuracy", "accuracy")
DIAGNOSTIC = ("sensitivity", "specificity", "ppv", "npv", "f1")
CALIBRATION = ("brier", "ece")
ABOUT_MAIN = (
    "With 95% confidence intervals over patients. Each label is one-vs-rest, "
    "and `all` is the macro average; but multi-class accuracy is the fraction of correct cases, "
    "and balanced accuracy the mean sensitivity. Uncertain labels are left out."
)
ABOUT_DIAGNOSTIC = (
    "For the predicted labels. PPV and NPV hold only at the prevalence of these cases. The "
    "expected calibration error (ECE) has ten bins of equal width; among three or more classes, "
    "`all` is that of the most probable class. ECE is biased upwards, so it has no interval."
)
ABOUT_THRESHOLDS = (
    "Each class against the rest, where its probability reaches the threshold that maximised "
    "Youden's index on the validation cases."
)
UNCALIBRATED = (
    "The model has no calibration for these labels, so its probabilities only rank the cases. A "
    "run fits one if `val` has five positive and five negative patients."
)
ABOUT_PATIENTS = (
    "A patient has the mean probability and the majority vote of their cases. A label on which "
    "a patient's ground truth differs between cases is left out."
)
ABOUT_CROSS_FITTED = (
    f"Each of {FOLDS} folds of the patients is calibrated, and given thresholds, by a fit to the "
    "other folds. These are the metrics to expect on new cases."
)


def scored_classes(classes: Classes, cases: Sequence[Case]) -> Classes:
    """Adds the multi-class classes that only the data has, or the metrics would be inflated."""
    known = set(map(label_key, classes.names))
    in_data = sorted({name for case in cases for name in case.source.classes})
    if known.isdisjoint(map(label_key, in_data)):
        raise UserError(
            f"the data's labels ({', '.join(in_data[:20])}) and the predictions' "
            f"({', '.join(classes.names[:20])}) have no name in common. Give them the same names: "
            "a column of probabilities is named after its class."
        )
    if not classes.multi_label and any(len(classes_of(case)) != 1 for case in cases):
        raise UserError(
            "the model is multi-class, but here a case may have several labels or none. "
            "Give data with one `label` column."
        )
    if unknown := [name for name in Classes.of(cases).names if label_key(name) not in known]:
        outcome = "is not scored" if classes.multi_label else "is scored as never predicted"
        warn_about_scores(
            f"the predictions have no label for {', '.join(unknown)}, which {outcome}. "
            f"Theirs are {', '.join(classes.names[:20])}."
        )
    return classes if classes.multi_label else Classes((*classes.names, *unknown), False)


def with_ground_truth(
    classes: Classes, cases: Sequence[Case], probabilities: Array, chosen: Array
) -> Predictions:
    """`classes` may end in some that only the ground truth has, which are never predicted."""
    padding = [(0, 0), (0, len(classes.names) - probabilities.shape[1])]
    truth = classes.truth(cases)
    return Predictions(classes, np.pad(probabilities, padding), truth, np.pad(chosen, padding))


def summarise_labels(split: str, cases: Sequence[Case], predictions: Predictions) -> Evaluation:
    names, patients = predictions.classes.names, [case.patient_key for case in cases]
    overall, *by_class = estimates = predictions.estimates(patients)
    if not any(overall.values()):
        raise UserError("every label is uncertain, so no metric is defined. Check the table.")
    if caveat := predictions.caveat(patients):
        warn_about_scores(caveat)
    if unscored := [*compress(names, ~scorable(predictions.truth))]:
        warn_about_scores(
            f"no scored case is positive, or none is negative, for {few_of(unscored)}, so the "
            "average AUROC leaves that out."
        )
    counts = (predictions.truth == 1).sum(0).tolist()
    diagnostic = _table(predictions, estimates, DIAGNOSTIC + CALIBRATION)
    evaluation = Evaluation(
        task="labels",
        split=split,
        **summary_of(len(cases), overall),
        labels={
            label: dict.fromkeys(metrics) | means_of(metrics) | {"cases": count}
            for label, metrics, count in zip(names, by_class, counts, strict=True)
        },
        per_case=_rows(cases, predictions),
        table=_table(predictions, estimates, (*MAIN, "kappa")),
        label_intervals=dict(zip(names, map(intervals_of, by_class), strict=True)),
        details=[Section("Diagnostic accuracy and calibration", ABOUT_DIAGNOSTIC, diagnostic)],
    )
    if (groups := Patients(patients)).has_repeats:
        by_patient = predictions.by_patient(groups)
        estimates = by_patient.estimates(range(count := len(by_patient.truth)))
        table = _table(by_patient, estimates, ("auroc", *DIAGNOSTIC, *CALIBRATION), "Patients")
        evaluation.details.append(Section("Per patient", ABOUT_PATIENTS, table))
        evaluation.per_patient.update(summary_of(count, estimates[0]))
        evaluation.per_patient["labels"] = {
            name: summary_of(count, metrics)
            for name, metrics in zip(names, estimates[1:], strict=True)
        }
    return evaluation


def add_thresholds(
    evaluation: Evaluation, cases: Sequence[Case], predictions: Predictions, thresholds: Array
) -> None:
    """`thresholds` are those that each case was given, which differ between the folds."""
    count, means = thresholds.shape[1], thresholds.mean(0).tolist()
    classes = Classes(predictions.classes.names[:count], multi_label=True)
    probabilities, truth = predictions.probabilities[:, :count], predictions.truth[:, :count]
    one_vs_rest = Predictions.of(classes, probabilities, truth, thresholds)
    by_class = one_vs_rest.estimates([case.patient_key for case in cases])[1:]
    table = []
    for name, threshold, metrics in zip(classes.names, means, by_class, strict=True):
        evaluation.labels[name]["threshold"] = threshold
        for metric in ("sensitivity", "specificity") if predictions.is_top_label else ():
            evaluation.labels[name][f"{metric}_at_threshold"] = means_of(metrics).get(metric)
        table.append(
            {"Label": name, "Threshold": f"{threshold:.3g}"} | cells_of(metrics, DIAGNOSTIC)
        )
    evaluation.details.append(Section("Operating thresholds", ABOUT_THRESHOLDS, table))


def add_cross_fitted(
    evaluation: Evaluation, cases: Sequence[Case], predictions: Predictions, fitted_on: int
) -> None:
    """Flags the scores of a model that was calibrated on `fitted_on` of these cases."""
    patients = [case.patient_key for case in cases]
    out_of_fold = cross_fitted(predictions, patients)
    estimates = out_of_fold.estimates(patients)
    # Pooling the folds would only add noise to the metrics that a calibration leaves alone.
    affected = ("accuracy", "balanced_accuracy", *DIAGNOSTIC, *CALIBRATION)
    metrics = {name: estimates[0][name] for name in affected}
    evaluation.cross_fitted.update(summary_of(len(cases), metrics))
    table = _table(out_of_fold, estimates, affected[1:])
    evaluation.details.append(Section("Cross-fitted", ABOUT_CROSS_FITTED, table))
    texts = (
        f"{title_of(name)} {value.mean:.3f}"
        for name in ("balanced_accuracy", "ece")
        if (value := metrics[name])
    )
    message = fitted_on_message(fitted_on, len(cases))
    warn_about_scores(f"{message} Cross-fitted: {', '.join(texts)}.")


def measure_labels(cases: Sequence[Case], predictions: Predictions) -> Measure:
    def measure(rows: Sequence[int], labels: Collection[str]) -> Measured:
        if not rows:
            return Measured({}, {})
        part = predictions.of_cases(rows).of_labels(labels)
        overall, *by_class = part.estimates([cases[row].patient_key for row in rows])
        return Measured(overall, dict(zip(part.classes.names, by_class, strict=True)))

    return measure


def _rows(cases: Sequence[Case], predictions: Predictions) -> list[dict[str, Any]]:
    names, rows = predictions.classes.names, []
    columns = [f"probability/{name}" for name in names]
    for index, case in enumerate(cases):
        row: dict[str, Any] = {"case": case.name, "patient": case.patient}
        row["true_label"] = ";".join(classes_of(case))
        row["predicted_label"] = ";".join(names[n] for n in predictions.chosen[index].nonzero()[0])
        if predictions.classes.multi_label:
            row["uncertain"] = ";".join(compress(names, predictions.truth[index] == UNCERTAIN))
        row.update(zip(columns, predictions.probabilities[index].tolist(), strict=True))
        rows.append(row)
    return rows


def _table(
    predictions: Predictions,
    estimates: Sequence[Metrics],
    shown: Sequence[str],
    unit: str = "Cases",
) -> list[dict[str, str]]:
    """Returns a row of one-vs-rest metrics for each class, and then the overall row."""
    overall, *by_class = estimates
    counts = (predictions.truth == 1).sum(0).tolist()
    blank = dict.fromkeys(cells_of(overall, shown), "")  # for what only the overall row has
    rows = [*zip(predictions.classes.names, counts, by_class, strict=True)]
    return [
        {"Label": name, unit: f"{count:,}"} | blank | cells_of(metrics, shown)
        for name, count, metrics in [*rows, ("all", len(predictions.truth), overall)]
    ]


def label_tables(evaluation: Evaluation) -> list[Section]:
    return [Section("Scores", ABOUT_MAIN, table=evaluation.table), *evaluation.details]
