"""Metrics with 95% confidence intervals, from a bootstrap over patients."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from medloom.io.volume import Array

RESAMPLES = 2000
_WEIGHTS_PER_CHUNK = 2**20

Statistic = Callable[[Array], Array]
"""Maps (R, cases) counts of each case in each of R resamples to (R, ...) metrics."""


@dataclass(frozen=True)
class Estimate:
    mean: float
    interval: tuple[float, float] | None
    """It is None if there are too few patients for a confidence interval."""

    @classmethod
    def of(cls, draws: Array) -> "Estimate | None":
        """Summarises one metric's values from `bootstrap`, or returns None if it is undefined."""
        if np.isnan(draws[0]):
            return None
        if not (defined := draws[1:][~np.isnan(draws[1:])]).size:
            return cls(float(draws[0]), None)
        low, high = np.percentile(defined, (2.5, 97.5)).tolist()
        return cls(float(draws[0]), (low, high))


def means_of(estimates: Mapping[str, Estimate | None]) -> dict[str, float]:
    return {name: value.mean for name, value in estimates.items() if value}


def intervals_of(estimates: Mapping[str, Estimate | None]) -> dict[str, tuple[float, float]]:
    """A metric without a confidence interval gets its whole range, from 0 to 1."""
    return {name: value.interval or (0.0, 1.0) for name, value in estimates.items() if value}


def group_indices(keys: Sequence[Hashable]) -> list[int]:
    """Numbers the distinct keys from 0 in order of appearance, and returns each key's number."""
    indices: dict[Hashable, int] = {}
    return [indices.setdefault(key, len(indices)) for key in keys]


def bootstrap(statistic: Statistic, patients: Sequence[Hashable]) -> Array:
    """Returns the statistic of the original cases, followed by that of each resample.

    Whole patients are resampled, because one patient's scans are not independent. The same
    patients always give the same resamples, so the difference of two results is paired.
    """
    groups = group_indices(patients)
    size, rng = len(set(groups)), np.random.default_rng(0)
    results = [statistic(np.ones((1, len(groups))))]
    per_chunk = max(1, _WEIGHTS_PER_CHUNK // len(groups))
    for done in range(0, RESAMPLES if size > 1 else 0, per_chunk):
        times_drawn = [
            np.bincount(rng.integers(size, size=size), minlength=size)
            for _ in range(min(per_chunk, RESAMPLES - done))
        ]
        results.append(statistic(np.array(times_drawn, float)[:, groups]))
    return np.concatenate(results)


def over_repeats(repeats: Sequence[Array]) -> Array:
    """Averages the `bootstrap` results of several seeds, resampling the seeds too.

    This is the Multi-Bootstrap (Sellam et al., 2022, arXiv:2106.16163). It is deterministic.
    """
    draws = np.array(repeats)
    drawn = np.random.default_rng(1).integers(len(draws), size=draws.shape)
    drawn[:, 0] = range(len(draws))
    return np.take_along_axis(draws, drawn, axis=0).mean(0)


def ratio(numerator: Array, denominator: Array) -> Array:
    """Divides elementwise, and returns NaN where the denominator is 0."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def mean_where_defined(scores: Array) -> Array:
    """Averages over the last axis, ignoring NaN."""
    return ratio(np.nansum(scores, -1), (~np.isnan(scores)).sum(-1))


def mean_over_labels(scores: Array) -> Statistic:
    """Returns the macro average as a statistic. `scores` is (cases, labels), NaN if undefined."""
    values, defined = np.nan_to_num(scores), ~np.isnan(scores)
    return lambda weights: mean_where_defined(ratio(weights @ values, weights @ defined))


def estimate(scores: Array, patients: Sequence[Hashable]) -> Estimate | None:
    """Bootstraps `mean_over_labels` over the patients that have a score, if there are any."""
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
