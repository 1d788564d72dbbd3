"""Calibration of class probabilities, and each label's operating threshold.

A multi-label model gets Platt scaling for each label (Platt, 1999). A multi-class model gets
bias-corrected temperature scaling (Alexandari et al., 2020, arXiv:1901.06852). Both are an affine
map of the logits. A threshold maximises Youden's index, the sum of sensitivity and specificity.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit, log_expit, log_softmax, logit, softmax

from medloom.data.labels import UNCERTAIN, Classes
from medloom.io.calibration import LabelCalibration
from medloom.io.volume import Array
from medloom.tasks.classification.metrics import Predictions, fewer_patients
from medloom.tasks.intervals import MIN_PATIENTS, Patients, group_indices

FOLDS = 5
MIN_SLOPE = 0.01
"""A positive slope keeps the ranking of the cases, even where the model looks useless."""
BIAS_PENALTY = 0.1
"""This weak prior keeps the bias of a class with few or no cases finite."""


@dataclass(frozen=True)
class Calibration:
    """Each array has a value for each class."""

    slopes: Array
    intercepts: Array
    thresholds: Array
    is_fitted: Array
    """It is False for a class whose probabilities are left as they are."""

    @classmethod
    def none(cls, count: int) -> Self:
        return cls(np.ones(count), np.zeros(count), np.full(count, 0.5), np.zeros(count, bool))

    @classmethod
    def of(cls, labels: Sequence[LabelCalibration | None]) -> Self:
        result = cls.none(len(labels))
        for n, label in enumerate(labels):
            if label:
                result.slopes[n], result.intercepts[n] = label.slope, label.intercept
                result.thresholds[n], result.is_fitted[n] = label.threshold, True
        return result

    def by_label(self, names: Sequence[str]) -> dict[str, LabelCalibration]:
        return {
            names[n]: LabelCalibration(
                slope=self.slopes[n], intercept=self.intercepts[n], threshold=self.thresholds[n]
            )
            for n in np.flatnonzero(self.is_fitted).tolist()
        }

    @classmethod
    def fit(cls, raw: Predictions, patients: Sequence[Hashable]) -> Self:
        """A label is fitted if it has `MIN_PATIENTS` positive and negative patients.

        A multi-class model is fitted as a whole, if at least half of its classes have that many.
        """
        result, truth = cls.none(len(raw.classes.names)), raw.truth
        logits, known = _logits(raw.probabilities, raw.classes), truth != UNCERTAIN
        has_enough = fewer_patients(truth, Patients(patients)) >= MIN_PATIENTS
        if raw.classes.multi_label:
            result.is_fitted[:] = has_enough
            for n in np.flatnonzero(has_enough):
                fitted = _platt(logits[known[:, n], n], truth[known[:, n], n] == 1)
                result.slopes[n], result.intercepts[n] = fitted
        elif 2 * has_enough.sum() >= len(has_enough):
            rows = (truth == 1).any(1)
            result.is_fitted[:] = True
            result.slopes[:], result.intercepts[:] = _temperature(logits[rows], truth[rows] == 1)
        calibrated = result(raw.probabilities, raw.classes)
        for n in np.flatnonzero(has_enough & result.is_fitted):
            result.thresholds[n] = _youden(calibrated[known[:, n], n], truth[known[:, n], n] == 1)
        if not (raw.classes.multi_label or raw.is_top_label):
            result.thresholds[0] = 1 - result.thresholds[-1]  # two classes share one decision
        return result

    def on_logits(self, logits: Array, classes: Classes) -> Array:
        """Returns the calibrated probabilities of (..., classes) logits."""
        logits = logits * self.slopes + self.intercepts
        return expit(logits) if classes.multi_label else softmax(logits, axis=-1)

    def __call__(self, probabilities: Array, classes: Classes) -> Array:
        return self.on_logits(_logits(probabilities, classes), classes)


def cross_fitted(raw: Predictions, patients: Sequence[Hashable]) -> Predictions:
    """Calibrates and thresholds each fold of the patients by a fit to the other folds."""
    indices = np.array(group_indices(patients))
    # The folds are stratified by each patient's rarest class.
    present = Patients(patients).total(raw.truth == 1) > 0
    frequency = present.sum(0) + np.linspace(0, 0.5, present.shape[1])  # without ties
    rarest = np.where(present, frequency, np.inf).min(1)
    folds = (rarest.argsort(kind="stable").argsort() % FOLDS)[indices]
    probabilities, thresholds = np.zeros((2, *raw.probabilities.shape))
    for fold in np.unique(folds):
        others = np.flatnonzero(folds != fold)
        fitted = Calibration.fit(raw.of_cases(others.tolist()), indices[others].tolist())
        probabilities[folds == fold] = fitted(raw.probabilities[folds == fold], raw.classes)
        thresholds[folds == fold] = fitted.thresholds
    return Predictions.of(raw.classes, probabilities, raw.truth, thresholds)


def _logits(probabilities: Array, classes: Classes) -> Array:
    limits = np.finfo(float)
    clipped = probabilities.clip(limits.tiny, 1 - limits.epsneg)
    return logit(clipped) if classes.multi_label else np.log(clipped)


def _minimise(loss: Callable[[Array], tuple[float, Array]], count: int) -> Array:
    """Returns the slope and `count` intercepts. `loss` gives its value and its gradient."""
    from scipy.optimize import minimize

    bounds = [(MIN_SLOPE, None), *[(None, None)] * count]
    return minimize(loss, np.r_[1, np.zeros(count)], jac=True, bounds=bounds, tol=1e-12).x


def _platt(logits: Array, is_positive: Array) -> tuple[float, float]:
    # Platt's smoothed targets keep the slope finite where the classes do not overlap.
    positives, negatives = is_positive.sum(), (~is_positive).sum()
    targets = np.where(is_positive, 1 - 1 / (positives + 2), 1 / (negatives + 2))
    centred = logits - logits.mean()

    def loss(parameters: Array) -> tuple[float, Array]:
        z = parameters[0] * centred + parameters[1]
        errors = expit(z) - targets
        value = -(targets @ log_expit(z) + (1 - targets) @ log_expit(-z))
        return value, np.array([errors @ centred, errors.sum()])

    slope, intercept = _minimise(loss, 1)
    return slope, intercept - slope * logits.mean()


def _temperature(logits: Array, is_true: Array) -> tuple[float, Array]:
    """Returns the inverse temperature and each class's bias."""
    # The targets are smoothed by one wrong case in all, for the same reason as Platt's.
    targets = (is_true * len(logits) + 1 / logits.shape[1]) / (len(logits) + 1)

    def loss(parameters: Array) -> tuple[float, Array]:
        slope, biases = parameters[0], parameters[1:]
        log_probabilities = log_softmax(slope * logits + biases, axis=1)
        errors = np.exp(log_probabilities) - targets
        value = BIAS_PENALTY * biases @ biases / 2 - np.vdot(targets, log_probabilities)
        return value, np.r_[np.vdot(errors, logits), errors.sum(0) + BIAS_PENALTY * biases]

    slope, *biases = _minimise(loss, logits.shape[1])
    return slope, np.array(biases)


def _youden(probabilities: Array, is_positive: Array) -> float:
    """Returns the best threshold, midway between two neighbouring probabilities."""
    values, levels = np.unique(probabilities, return_inverse=True)
    if len(values) < 2:
        return 0.5
    negatives_below, positives_below = (
        np.bincount(levels, kind).cumsum()[:-1] / kind.sum() for kind in (~is_positive, is_positive)
    )
    best = np.argmax(negatives_below - positives_below)
    return float(values[best : best + 2].mean())
