"""Classification metrics, for each class against the rest and overall."""

import re
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from medloom.data.labels import UNCERTAIN, Classes, label_key
from medloom.io.volume import Array
from medloom.tasks.agreement import quadratic_kappa
from medloom.tasks.intervals import MIN_PATIENTS, Estimate, Estimates, Metrics, Patients, ratio

MONITORED = ("auroc", "accuracy", "balanced_accuracy", "average_precision")
CALIBRATION_BINS = 10


def chosen_classes(
    probabilities: Array, multi_label: bool, thresholds: Array | None = None
) -> Array:
    """Returns a (cases, classes) matrix that is True for the predicted classes.

    Among three or more classes of a multi-class problem, the most probable one is predicted.
    """
    margins = probabilities - (0.5 if thresholds is None else thresholds)
    if multi_label:
        return margins >= 0
    scores = margins if probabilities.shape[1] == 2 else probabilities
    return np.arange(probabilities.shape[1]) == scores.argmax(1)[:, None]


def scorable(truth: Array) -> Array:
    """Returns whether each class has both a positive and a negative case."""
    return (truth == 1).any(0) & (truth == 0).any(0)


def fewer_patients(truth: Array, patients: Patients) -> Array:
    """Returns each class's number of positive or of negative patients, whichever is smaller."""
    return np.min([np.count_nonzero(patients.total(truth == n), axis=0) for n in (0, 1)], axis=0)


@dataclass(frozen=True)
class Predictions:
    classes: Classes
    probabilities: Array
    """Its shape is (cases, classes), like that of `truth` and `chosen`."""
    truth: Array
    chosen: Array

    @classmethod
    def of(
        cls, classes: Classes, probabilities: Array, truth: Array, thresholds: Array | None = None
    ) -> "Predictions":
        chosen = chosen_classes(probabilities, classes.multi_label, thresholds)
        return cls(classes, probabilities, truth, chosen)

    @property
    def is_top_label(self) -> bool:
        """Whether a case is predicted as the most probable of several classes."""
        return not self.classes.multi_label and len(self.classes.names) > 2

    def of_cases(self, rows: Sequence[int]) -> "Predictions":
        arrays = (array[[*rows]] for array in (self.probabilities, self.truth, self.chosen))
        return Predictions(self.classes, *arrays)

    def of_labels(self, keys: Collection[str]) -> "Predictions":
        """Keeps the labels with these `label_key`s. Multi-class data keeps all its classes."""
        keep = [
            label_key(name) in keys or not self.classes.multi_label for name in self.classes.names
        ]
        classes = replace(self.classes, names=tuple(compress(self.classes.names, keep)))
        arrays = (array[:, keep] for array in (self.probabilities, self.truth, self.chosen))
        return Predictions(classes, *arrays)

    def by_patient(self, patients: Patients) -> "Predictions":
        """Gives each patient their cases' mean probability and majority vote.

        A label on which a patient's cases disagree is uncertain.
        """
        counts = patients.total(np.ones((len(self.truth), 1)))
        probabilities = patients.total(self.probabilities) / counts
        positive, negative = (patients.total(self.truth == n) > 0 for n in (1, 0))
        truth = np.where(positive == negative, UNCERTAIN, positive).astype(np.int8)
        if not self.classes.multi_label:
            truth[(positive & negative).any(1)] = UNCERTAIN
        # The probability breaks a tie between classes, and weighs less than one vote.
        votes = (patients.total(self.chosen) + probabilities / 4) / counts
        chosen = chosen_classes(votes, self.classes.multi_label)
        return Predictions(self.classes, probabilities, truth, chosen)

    def auroc(self, patients: Patients) -> Estimates:
        return _ranking_metrics(self.probabilities, self.truth, patients)[0]

    def _one_vs_rest(self, patients: Patients) -> Iterator[tuple[str, Estimates]]:
        """Yields one metric at a time, since each holds a value for every patient and class."""
        chosen, present, absent = self.chosen, self.truth == 1, self.truth == 0
        known, tp, tn = present | absent, present & chosen, absent & ~chosen
        auroc, precision = _ranking_metrics(self.probabilities, self.truth, patients)
        sensitivity = Estimates.of_proportion(tp, present, patients)
        specificity = Estimates.of_proportion(tn, absent, patients)
        yield "auroc", auroc
        yield "accuracy", Estimates.of_proportion(tp | tn, known, patients)
        yield "balanced_accuracy", sensitivity.averaged_with(specificity)
        yield "average_precision", precision
        yield "sensitivity", sensitivity
        yield "specificity", specificity
        yield "ppv", Estimates.of_proportion(tp, chosen & known, patients)
        yield "npv", Estimates.of_proportion(tn, ~chosen & known, patients)
        f1 = Estimates.of_ratio(2.0 * tp, 1.0 * present + (chosen & known), patients)
        yield "f1", replace(f1, max_sample_size=f1.patients)
        errors = (self.probabilities - present) ** 2 * known
        yield "brier", Estimates.of_ratio(errors, known, patients)

    def estimates(self, patients: Sequence[Hashable]) -> list[Metrics]:
        """Returns the overall metrics, followed by each class's.

        The overall metrics are macro averages. But multi-class accuracy is the fraction of correct
        cases, multi-class balanced accuracy is the mean sensitivity, and the calibration error of
        three or more classes is that of the most probable one.
        """
        groups, columns = Patients(patients), {}
        for name, metric in self._one_vs_rest(groups):
            columns[name] = [metric.macro(), *metric.by_label()]
        columns["ece"] = [
            None if np.isnan(error) else Estimate(error, None)
            for error in self._calibration_errors()
        ]
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        if not self.classes.multi_label:
            known = (self.truth != UNCERTAIN).any(1, keepdims=True)
            correct = (self.chosen & (self.truth == 1)).any(1, keepdims=True)
            rows[0]["accuracy"] = Estimates.of_proportion(correct, known, groups).macro()
            rows[0]["balanced_accuracy"] = rows[0]["sensitivity"]
            rows[0] |= self._kappa(patients)
        return rows

    def _kappa(self, patients: Sequence[Hashable]) -> Metrics:
        """Classes that are three or more integers are grades, whose order matters."""
        names, known = self.classes.names, (self.truth == 1).any(1)
        are_integers = all(re.fullmatch(r"-?\d{1,9}", name) for name in names)
        if len(names) < 3 or not (are_integers and known.any()):
            return {}
        grades, groups = np.array(names, float), Patients([*compress(patients, known)])
        true, predicted = (grades[matrix[known].argmax(1)] for matrix in (self.truth, self.chosen))
        return {"kappa": quadratic_kappa(true, predicted, groups).macro()}

    def overall(self) -> dict[str, float]:
        """Returns those of the `MONITORED` metrics that are defined."""
        metrics = self.estimates(range(len(self.truth)))[0]
        return {name: value.mean for name in MONITORED if (value := metrics[name])}

    def _calibration_errors(self) -> list[float]:
        """Returns the overall expected calibration error (ECE), followed by each class's."""
        columns = zip(self.probabilities.T, self.truth.T, strict=True)
        errors = [calibration_error(p[y != UNCERTAIN], y[y != UNCERTAIN]) for p, y in columns]
        if self.is_top_label:
            return [calibration_error(*self.top_label()), *errors]
        return [float(ratio(np.nansum(errors), np.isfinite(errors).sum())), *errors]

    def top_label(self) -> tuple[Array, Array]:
        """Returns the probability of each case's most probable class, and whether it is right."""
        rows = np.flatnonzero((self.truth != UNCERTAIN).any(1))
        top = rows, self.probabilities[rows].argmax(1)
        return self.probabilities[top], self.truth[top] == 1

    def caveat(self, patients: Sequence[Hashable]) -> str | None:
        counts = fewer_patients(self.truth, Patients(patients))
        if not (rare := [*compress(self.classes.names, (counts > 0) & (counts < MIN_PATIENTS))]):
            return None
        return (
            f"fewer than {MIN_PATIENTS} scored patients are positive, or negative, for "
            f"{few_of(rare)}, which is too few for a confidence interval."
        )

    def mistakes(self) -> list[int]:
        """Returns the indices of the misclassified cases, the most confident first."""
        wrong = (self.chosen != (self.truth == 1)) & (self.truth != UNCERTAIN)
        gaps = (abs(self.probabilities - self.truth) * wrong).max(1)
        return [case for case in np.argsort(-gaps, kind="stable").tolist() if wrong[case].any()]


def few_of(names: Sequence[str]) -> str:
    return ", ".join(names[:10]) + f" and {len(names) - 10:,} more" * (len(names) > 10)


def reliability(probabilities: Array, outcomes: Array) -> Array:
    """Returns the mean probability, mean outcome and fraction of the cases, of each filled bin."""
    bins = np.minimum(probabilities * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    counts = np.bincount(bins)
    means = [ratio(np.bincount(bins, values), counts) for values in (probabilities, outcomes)]
    return np.array([*means, counts / max(len(bins), 1)])[:, counts > 0]


def calibration_error(probabilities: Array, outcomes: Array) -> float:
    predicted, observed, fractions = reliability(probabilities, outcomes)
    return float(fractions @ abs(predicted - observed)) if len(fractions) else np.nan


def _ranking_metrics(
    probabilities: Array, truth: Array, patients: Patients
) -> tuple[Estimates, Estimates]:
    """Returns AUROC, with the variance of DeLong and Obuchowski, and average precision."""
    present, absent = truth == 1, truth == 0
    columns = zip(probabilities.T, present.T, absent.T, strict=True)
    ranked = np.array([_rank(*column) for column in columns])
    placements, precisions, influences = ranked.transpose(1, 2, 0)
    positives, negatives = (
        Estimates.of_ratio(placements * kind, kind, patients) for kind in (present, absent)
    )
    auroc = np.where(scorable(truth), positives.values, np.nan)
    # Newcombe's form of Hanley and McNeil's variance holds even where the classes do not overlap.
    m, n = positives.patients, negatives.patients
    overlap = (1 - auroc) / (2 - auroc) + auroc / (1 + auroc)
    size = np.nan_to_num(m * n / (1 + ((m + n) / 2 - 1) * overlap))
    precision = Estimates.of_proportion(precisions * present, present, patients)
    # Two complementary classes have one AUROC, which must not count as two results.
    is_binary = truth.shape[1] == 2 and (present[:, 0] == absent[:, 1]).all()
    aurocs = replace(positives.two_sample(negatives), values=auroc, max_sample_size=size)
    return (
        replace(aurocs, are_repeats=is_binary),
        replace(precision, deviations=precision.deviations + patients.total(influences)),
    )


def _rank(scores: Array, present: Array, absent: Array) -> Array:
    """Returns three values for each case, from which the ranking metrics of a class follow.

    They are the fraction of the other group that it is ranked rightly against, the precision at its
    score, and its effect on the average precision through the precision at lower scores.
    """
    levels = np.unique(-scores, return_inverse=True)[1]  # tied scores share a threshold
    new_true, new_false = np.bincount(levels, present), np.bincount(levels, absent)
    true, false = new_true.cumsum(), new_false.cumsum()
    positives, negatives, flagged = max(true[-1], 1), max(false[-1], 1), (true + false).clip(1)
    above, below = (true - new_true / 2) / positives, 1 - (false - new_false / 2) / negatives
    precision, weight = true / flagged, new_true / flagged / positives
    gain, loss = ((weight * part)[::-1].cumsum()[::-1] for part in (1 - precision, precision))
    placement = np.where(present, below[levels], above[levels])
    return np.array([placement, precision[levels], present * gain[levels] - absent * loss[levels]])
