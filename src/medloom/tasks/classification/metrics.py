"""Classification metrics. They take case weights, so that bootstrap resamples are vectorised."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from medloom.data.labels import UNCERTAIN, Classes
from medloom.io.volume import Array
from medloom.tasks.bootstrap import Estimate, bootstrap, group_indices, mean_where_defined, ratio

METRICS = ("auroc", "accuracy", "balanced_accuracy", "average_precision")
MIN_PATIENTS = 3
CLASS_METRICS = (*METRICS, "sensitivity", "specificity")


def chosen_classes(probabilities: Array, multi_label: bool) -> Array:
    """Returns a (cases, classes) matrix that is True for the predicted classes."""
    if multi_label:
        return probabilities >= 0.5
    return np.arange(probabilities.shape[1]) == probabilities.argmax(1)[:, None]


def scorable(truth: Array) -> Array:
    """Returns whether each class has both a positive and a negative case."""
    return (truth == 1).any(0) & (truth == 0).any(0)


@dataclass(frozen=True)
class Predictions:
    classes: Classes
    probabilities: Array
    """Its shape is (cases, classes), like that of `truth`."""
    truth: Array

    @property
    def chosen(self) -> Array:
        return chosen_classes(self.probabilities, self.classes.multi_label)

    def scores(self, weights: Array) -> Array:
        """Returns (R, 1 + classes, `CLASS_METRICS`): the overall metrics, then one-vs-rest ones.

        The overall metrics are macro averages. But multi-class accuracy is the fraction of correct
        cases, and multi-class balanced accuracy is the mean sensitivity.
        """
        columns = zip(self.probabilities.T, self.chosen.T, self.truth.T, strict=True)
        by_class = np.stack([_one_vs_rest(weights, *column) for column in columns], axis=-1)
        overall = mean_where_defined(by_class)
        if not self.classes.multi_label:
            known = (self.truth != UNCERTAIN).any(1)
            correct = (self.chosen & (self.truth == 1)).any(1)
            sensitivity = overall[:, CLASS_METRICS.index("sensitivity")]
            overall[:, METRICS.index("accuracy")] = ratio(weights @ correct, weights @ known)
            overall[:, METRICS.index("balanced_accuracy")] = sensitivity
        return np.concatenate([overall[..., None], by_class], axis=-1).swapaxes(1, 2)

    def overall(self) -> dict[str, float]:
        """Returns those of the overall `METRICS` that are defined."""
        values = self.scores(np.ones((1, len(self.truth))))[0, 0].tolist()
        return {name: values[n] for n, name in enumerate(METRICS) if not np.isnan(values[n])}

    def estimates(self, patients: Sequence[Hashable]) -> list[dict[str, Estimate | None]]:
        """Returns the overall metrics with confidence intervals, followed by each class's."""
        draws = np.moveaxis(bootstrap(self.scores, patients), 0, -1)
        draws[1:][self._is_rare(patients) | ~scorable(self.truth), :, 1:] = np.nan
        if self.has_too_few_patients(patients):
            draws[0, [name != "accuracy" for name in CLASS_METRICS], 1:] = np.nan
        return [dict(zip(CLASS_METRICS, map(Estimate.of, row), strict=True)) for row in draws]

    def _is_rare(self, patients: Sequence[Hashable]) -> Array:
        """Returns whether each class has too few patients for a reliable bootstrap."""
        groups = np.array(group_indices(patients))
        counts = [[len({*groups[column == n]}) for n in (0, 1)] for column in self.truth.T]
        return np.isin([*map(min, counts)], range(1, MIN_PATIENTS))

    def has_too_few_patients(self, patients: Sequence[Hashable]) -> bool:
        """Returns whether half of the scored classes are rare, so their mean has no interval."""
        return bool(2 * self._is_rare(patients).sum() >= scorable(self.truth).sum())

    def caveat(self, patients: Sequence[Hashable]) -> str | None:
        if not (rare := [*compress(self.classes.names, self._is_rare(patients))]):
            return None
        return (
            f"fewer than {MIN_PATIENTS} scored patients are positive, or negative, for "
            f"{', '.join(rare)}, "
            "so the scores are less certain than a bootstrap can show."
        )

    def mistakes(self) -> list[int]:
        """Returns the indices of the misclassified cases, the most confident first."""
        wrong = (self.chosen != (self.truth == 1)) & (self.truth != UNCERTAIN)
        gaps = (abs(self.probabilities - self.truth) * wrong).max(1)
        return [case for case in np.argsort(-gaps, kind="stable").tolist() if wrong[case].any()]


def _one_vs_rest(weights: Array, probability: Array, chosen: Array, truth: Array) -> Array:
    present, absent = truth == 1, truth == 0
    positives, negatives = weights @ present, weights @ absent
    tp, tn = weights @ (chosen & present), weights @ (~chosen & absent)
    sensitivity, specificity = ratio(tp, positives), ratio(tn, negatives)

    # The thresholds run from the highest probability down, and tied probabilities share one.
    order = np.argsort(-probability)
    starts = np.flatnonzero(np.diff(probability[order], prepend=np.inf))
    new_true, new_false = (
        np.add.reduceat(weights[:, order] * kind[order], starts, axis=1)
        for kind in (present, absent)
    )
    true, false = new_true.cumsum(1), new_false.cumsum(1)
    auroc = ratio((new_false * (true - new_true / 2)).sum(1), positives * negatives)
    precision = ratio(np.nansum(new_true * ratio(true, true + false), axis=1), positives)
    accuracy = ratio(tp + tn, positives + negatives)
    balanced = (sensitivity + specificity) / 2
    return np.stack([auroc, accuracy, balanced, precision, sensitivity, specificity], axis=1)
