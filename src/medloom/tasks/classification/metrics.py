"""Scores of predicted labels. Each takes weights on the cases, so all resamples go at once."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from medloom.data.classes import UNCERTAIN, Classes
from medloom.io.volume import Array
from medloom.tasks.bootstrap import Estimate, bootstrap, mean_where_defined, ratio

METRICS = ("auroc", "accuracy", "balanced_accuracy", "average_precision")
LEAST_PATIENTS = 3
CLASS_METRICS = (*METRICS, "sensitivity", "specificity")


def chosen_classes(probabilities: Array, multi_label: bool) -> Array:
    """(cases, classes), True for what the model says that a case has."""
    if multi_label:
        return probabilities >= 0.5
    return np.arange(probabilities.shape[1]) == probabilities.argmax(1)[:, None]


def scorable(truth: Array) -> Array:
    """For each class, whether some case has it and some case lacks it."""
    return (truth == 1).any(0) & (truth == 0).any(0)


@dataclass(frozen=True)
class Predictions:
    classes: Classes
    probabilities: Array
    """(cases, classes), as is the truth."""
    truth: Array

    @property
    def chosen(self) -> Array:
        return chosen_classes(self.probabilities, self.classes.multi_label)

    def scores(self, weights: Array) -> Array:
        """(R, 1 + classes, `CLASS_METRICS`): the whole first, then each class against the rest.

        The whole is the mean of the classes. But of rival classes, accuracy is the share of cases
        that are right, and balanced accuracy the mean sensitivity.
        """
        columns = zip(self.probabilities.T, self.chosen.T, self.truth.T, strict=True)
        by_class = np.stack([_of_one_class(weights, *column) for column in columns], axis=-1)
        whole = mean_where_defined(by_class)
        if not self.classes.multi_label:
            known, right = (
                (self.truth != UNCERTAIN).any(1),
                (self.chosen & (self.truth == 1)).any(1),
            )
            whole[:, METRICS.index("accuracy")] = ratio(weights @ right, weights @ known)
            whole[:, METRICS.index("balanced_accuracy")] = whole[
                :, CLASS_METRICS.index("sensitivity")
            ]
        return np.concatenate([whole[..., None], by_class], axis=-1).swapaxes(1, 2)

    def overall(self) -> dict[str, float]:
        """The `METRICS` that are defined."""
        whole = self.scores(np.ones((1, len(self.truth))))[0, 0].tolist()
        return {name: own for name, own in zip(METRICS, whole, strict=False) if not np.isnan(own)}

    def estimates(self, patients: Sequence[Hashable]) -> list[dict[str, Estimate | None]]:
        """Of the whole, then of each class."""
        draws = np.moveaxis(bootstrap(self.scores, patients), 0, -1)
        draws[1:][self._thin(patients) | ~scorable(self.truth), :, 1:] = np.nan
        if self.too_thin(patients):
            draws[0, [name != "accuracy" for name in CLASS_METRICS], 1:] = np.nan
        return [dict(zip(CLASS_METRICS, map(Estimate.of, own), strict=True)) for own in draws]

    def _thin(self, patients: Sequence[Hashable]) -> Array:
        """For each class, whether its patients are so few that a bootstrap would flatter."""
        fewest = [
            min(
                len({patients[case] for case in np.flatnonzero(marks == mark).tolist()})
                for mark in (0, 1)
            )
            for marks in self.truth.T
        ]
        return np.isin(fewest, range(1, LEAST_PATIENTS))

    def too_thin(self, patients: Sequence[Hashable]) -> bool:
        """Whether that holds for half of the scored classes, so that their mean has no interval."""
        return bool(2 * self._thin(patients).sum() >= scorable(self.truth).sum())

    def caveat(self, patients: Sequence[Hashable]) -> str | None:
        if not (thin := [*compress(self.classes.names, self._thin(patients))]):
            return None
        return (
            f"fewer than {LEAST_PATIENTS} scored patients have, or lack, {', '.join(thin)}, "
            "so the scores are less certain than a bootstrap can show."
        )

    def mistakes(self) -> list[int]:
        """The cases with a wrong label, the most confidently wrong first."""
        wrong = (self.chosen != (self.truth == 1)) & (self.truth != UNCERTAIN)
        gaps = (abs(self.probabilities - self.truth) * wrong).max(1)
        return [case for case in np.argsort(-gaps, kind="stable").tolist() if wrong[case].any()]


def _of_one_class(weights: Array, probability: Array, chosen: Array, truth: Array) -> Array:
    present, absent = truth == 1, truth == 0
    positives, negatives = weights @ present, weights @ absent
    hits, rejections = weights @ (chosen & present), weights @ (~chosen & absent)
    sensitivity, specificity = ratio(hits, positives), ratio(rejections, negatives)

    # From the highest probability down, with equal ones as one threshold.
    order = np.argsort(-probability)
    starts = np.flatnonzero(np.diff(probability[order], prepend=np.inf))
    new_true, new_false = (
        np.add.reduceat(weights[:, order] * kind[order], starts, axis=1)
        for kind in (present, absent)
    )
    true, false = new_true.cumsum(1), new_false.cumsum(1)
    auroc = ratio((new_false * (true - new_true / 2)).sum(1), positives * negatives)
    precision = ratio(np.nansum(new_true * ratio(true, true + false), axis=1), positives)
    accuracy = ratio(hits + rejections, positives + negatives)
    balanced = (sensitivity + specificity) / 2
    return np.stack([auroc, accuracy, balanced, precision, sensitivity, specificity], axis=1)
