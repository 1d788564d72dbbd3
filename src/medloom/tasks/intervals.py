"""Means with 95% intervals, from a bootstrap over patients."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from medloom.io.volume import Array

RESAMPLES = 2000


@dataclass(frozen=True)
class Estimate:
    mean: float
    interval: tuple[float, float] | None
    """None with a single patient, who says nothing of the spread."""


def estimate(scores: Array, patients: Sequence[Hashable]) -> Estimate | None:
    """The mean over labels of each label's mean over cases; None if no score is defined.

    `scores` is (cases, labels), with NaN where undefined. Whole patients are resampled, because
    one patient's scans are not independent.
    """
    defined = ~np.isnan(scores)
    scored = np.flatnonzero(defined.any(1))
    if not scored.size:
        return None
    numbers: dict[Hashable, int] = {}
    rows = [numbers.setdefault(patients[case], len(numbers)) for case in scored.tolist()]
    sums, counts = np.zeros((2, len(numbers), scores.shape[1]))
    np.add.at(sums, rows, np.nan_to_num(scores[scored]))
    np.add.at(counts, rows, defined[scored])

    def mean(times_drawn: Array) -> float:
        total, count = times_drawn @ sums, times_drawn @ counts
        return float((total[count > 0] / count[count > 0]).mean())

    size = len(numbers)
    if size == 1:
        return Estimate(mean(np.ones(1)), None)
    rng = np.random.default_rng(0)
    means = [
        mean(np.bincount(rng.integers(size, size=size), minlength=size)) for _ in range(RESAMPLES)
    ]
    low, high = np.percentile(means, (2.5, 97.5)).tolist()
    return Estimate(mean(np.ones(size)), (low, high))
