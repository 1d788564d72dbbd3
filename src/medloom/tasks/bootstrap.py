"""Scores with 95% intervals, from a bootstrap over patients."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from medloom.io.volume import Array

RESAMPLES = 2000
_WEIGHTS_AT_ONCE = 2**20

Statistic = Callable[[Array], Array]
"""From (R, cases), how often each resample holds each case, to (R, ...) scores."""


@dataclass(frozen=True)
class Estimate:
    mean: float
    interval: tuple[float, float] | None
    """None where the patients are too few to show the spread."""

    @classmethod
    def of(cls, draws: Array) -> "Estimate | None":
        """From one score's row of `bootstrap`; None if the score is undefined."""
        if np.isnan(draws[0]):
            return None
        if not (defined := draws[1:][~np.isnan(draws[1:])]).size:
            return cls(float(draws[0]), None)
        low, high = np.percentile(defined, (2.5, 97.5)).tolist()
        return cls(float(draws[0]), (low, high))


def numbered(patients: Sequence[Hashable]) -> list[int]:
    """Each case's patient as 0, 1, ... in the order in which they first appear."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(patient, len(numbers)) for patient in patients]


def bootstrap(statistic: Statistic, patients: Sequence[Hashable]) -> Array:
    """The statistic of the cases as they are, then of each resample.

    Whole patients are resampled, because one patient's scans are not independent. The same
    patients always give the same resamples, so the difference of two results is paired.
    """
    owners = numbered(patients)
    size, rng = len(set(owners)), np.random.default_rng(0)
    results = [statistic(np.ones((1, len(owners))))]
    at_once = max(1, _WEIGHTS_AT_ONCE // len(owners))
    for done in range(0, RESAMPLES if size > 1 else 0, at_once):
        times_drawn = [
            np.bincount(rng.integers(size, size=size), minlength=size)
            for _ in range(min(at_once, RESAMPLES - done))
        ]
        results.append(statistic(np.array(times_drawn, float)[:, owners]))
    return np.concatenate(results)


def over_repeats(repeats: Sequence[Array]) -> Array:
    """The mean of several seeds' `bootstrap`. Each resample also draws the seeds anew.

    This is the Multi-Bootstrap (Sellam et al., 2022, arXiv:2106.16163). It too is always the same.
    """
    draws = np.array(repeats)
    drawn = np.random.default_rng(1).integers(len(draws), size=draws.shape)
    drawn[:, 0] = range(len(draws))
    return np.take_along_axis(draws, drawn, axis=0).mean(0)


def ratio(above: Array, below: Array) -> Array:
    """NaN where there is nothing below."""
    return above / np.where(below > 0, below, np.nan)


def mean_where_defined(scores: Array) -> Array:
    """Along the last axis."""
    return ratio(np.nansum(scores, -1), (~np.isnan(scores)).sum(-1))


def mean_over_labels(scores: Array) -> Statistic:
    """Of each label's mean over cases. `scores` is (cases, labels), with NaN where undefined."""
    values, defined = np.nan_to_num(scores), ~np.isnan(scores)
    return lambda weights: mean_where_defined(ratio(weights @ values, weights @ defined))


def estimate(scores: Array, patients: Sequence[Hashable]) -> Estimate | None:
    """`mean_over_labels`, over the patients that have a score; None if none has."""
    scored = np.flatnonzero(~np.isnan(scores).all(1))
    if not scored.size:
        return None
    statistic = mean_over_labels(scores[scored])
    return Estimate.of(bootstrap(statistic, [patients[case] for case in scored.tolist()]))


def with_interval(estimate: Estimate | None, decimals: int = 3) -> str:
    if estimate is None:
        return "undefined"
    if estimate.interval is None:
        return f"{estimate.mean:.{decimals}f} (too few patients)"
    low, high = estimate.interval
    return f"{estimate.mean:.{decimals}f} ({low:.{decimals}f} to {high:.{decimals}f})"
