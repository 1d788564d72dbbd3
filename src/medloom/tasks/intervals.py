"""Metrics with 95% confidence intervals that hold from five patients upwards.

A metric's variance comes from the jackknife over patients, whose scans are not independent. The
jackknife's terms are kept, so that macro averages and paired differences need no further pass over
the cases. docs/statistics.md has the methods' sources and their simulated coverage.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import TypeVar

import numpy as np
from scipy.special import betaincinv, stdtrit

from medloom.io.volume import Array

MIN_PATIENTS = 5
TAIL = 0.025
ROUNDING = 1e-9

Real = TypeVar("Real", float, Array)
Interval = tuple[float, float]
UNIT: Interval = (0.0, 1.0)
NON_NEGATIVE: Interval = (0.0, math.inf)


class WholeRange(tuple[float, float]):
    """A metric's limits, where a result must have bounds but has no confidence interval."""


def group_indices(keys: Sequence[Hashable]) -> list[int]:
    """Numbers the distinct keys from 0 in order of appearance, and returns each key's number."""
    indices: dict[Hashable, int] = {}
    return [indices.setdefault(key, len(indices)) for key in keys]


def ratio(numerator: Array, denominator: Array) -> Array:
    """Divides elementwise, and returns NaN where the denominator is 0."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


class Patients:
    """The patient of each case."""

    def __init__(self, keys: Sequence[Hashable]) -> None:
        indices = np.array(group_indices(keys))
        self._order = np.argsort(indices, kind="stable")
        self._starts = np.flatnonzero(np.diff(indices[self._order], prepend=-1))
        self.has_repeats = len(self._starts) < len(keys)

    def total(self, values: Array) -> Array:
        """Sums (cases, labels) values over each patient's cases."""
        if not self.has_repeats:
            return values.astype(float, copy=False)
        return np.add.reduceat(values[self._order], self._starts, dtype=float)


@dataclass(frozen=True)
class Estimate:
    mean: float
    interval: Interval | None
    """It is None where the data is too little for a valid interval."""
    limits: Interval = UNIT
    """The range of the metric."""
    deviations: Array = field(default_factory=lambda: np.zeros(0), repr=False, compare=False)
    """Each patient's jackknife term. Their squares sum to the variance."""
    degrees_of_freedom: float = 1
    resolution: float = 0
    """For a metric of counts, the change that a single patient makes."""

    def minus(self, other: "Estimate") -> "Estimate":
        """Returns the paired difference from a result on the same patients, with a t interval."""
        difference = Estimate(
            self.mean - other.mean,
            self.interval and other.interval,
            (self.limits[0] - other.limits[1], self.limits[1] - other.limits[0]),
            self.deviations - other.deviations,
            min(self.degrees_of_freedom, other.degrees_of_freedom),
            max(self.resolution, other.resolution),
        )
        margin = _t(difference.degrees_of_freedom) * math.sqrt(difference._variance)
        return difference._with_margins(margin, margin)

    @property
    def _variance(self) -> float:
        # Two models that agree on every case of a small sample may still differ on the next one.
        return float(self.deviations @ self.deviations) + self.resolution**2

    def _with_margins(self, below: float, above: float) -> "Estimate":
        low, high = np.clip([self.mean - below, self.mean + above], *self.limits).tolist()
        return replace(self, interval=self.interval and (low, high))

    def verdict(self, higher_is_better: bool = True) -> str:
        """Says what a difference's interval shows."""
        low, high = self.interval or self.limits
        if low <= ROUNDING and high >= -ROUNDING:
            return "unclear"
        return "better" if (low > 0) == higher_is_better else "worse"


Metrics = dict[str, Estimate | None]
"""Each metric by its name. It is None where it is undefined."""


def over_seeds(repeats: Sequence[Estimate]) -> Estimate:
    """Averages the results of several seeds, with an interval over both patients and seeds.

    This is the Obuchowski-Rockette model with Hillis's degrees of freedom; a seed is a reader.
    """
    first, count = repeats[0], len(repeats)
    means = np.array([repeat.mean for repeat in repeats])
    deviations = np.array([repeat.deviations for repeat in repeats])
    average = replace(first, mean=float(means.mean()), deviations=deviations.mean(0))
    intervals = [repeat.interval for repeat in repeats if repeat.interval]
    if count == 1 or len(intervals) < count:
        return replace(average, interval=first.interval if count == 1 else None)
    # The seeds' means also differ because each seed errs on other patients.
    observed = float(means.var(ddof=1)) / count
    by_seeds = max(0, observed - float(deviations.var(0, ddof=1).sum()) / count)
    freedom = fmean(repeat.degrees_of_freedom for repeat in repeats)
    variance = average._variance + by_seeds
    uncertainty = observed**2 / (count - 1) + (variance - observed) ** 2 / freedom
    t = _t(variance**2 / uncertainty if uncertainty else freedom)
    # The intervals of the single seeds give the shape, which is skewed near a limit.
    single_error = math.sqrt(fmean(repeat._variance for repeat in repeats)) * _t(freedom)
    scale = t * math.sqrt(variance) / single_error if single_error else 1
    below, above = abs(np.mean(intervals, axis=0) - average.mean) * scale
    spread = t * math.sqrt(by_seeds)
    return average._with_margins(max(below, spread), max(above, spread))


@dataclass(frozen=True)
class Estimates:
    """One metric for each of several labels. Each array has the labels on its last axis."""

    values: Array
    """It is NaN where the metric is undefined."""
    deviations: Array
    """The (patients, labels) jackknife terms."""
    degrees_of_freedom: Array
    patients: Array
    """How many patients each value rests on."""
    max_sample_size: Array | None = None
    """For a metric of counts, the effective sample size is at most this, whatever was observed."""
    limits: Interval = UNIT
    are_repeats: bool = False
    """Whether all labels repeat one result, as the AUROCs of two complementary classes do."""

    @classmethod
    def of_ratio(
        cls, numerator: Array, denominator: Array, patients: Patients, limits: Interval = UNIT
    ) -> "Estimates":
        """Estimates the ratio of the sums of two (cases, labels) arrays."""
        tops, bottoms = patients.total(numerator), patients.total(denominator)
        total, count = bottoms.sum(0), np.count_nonzero(bottoms, axis=0)
        values = ratio(tops.sum(0), total)
        others = total - bottoms
        deviations = (tops - np.nan_to_num(values) * bottoms) / np.where(others > 0, others, np.inf)
        deviations *= np.sqrt(1 - 1 / count.clip(1))
        # A few patients with most of the cases leave fewer degrees of freedom.
        equal_patients = np.nan_to_num(ratio(total**2, _sum_of_squares(bottoms)))
        return cls(values, deviations, (equal_patients - 1).clip(1), count, limits=limits)

    @classmethod
    def of_mean(cls, scores: Array, patients: Patients, limits: Interval = UNIT) -> "Estimates":
        """Estimates the mean of (cases, labels) scores, which are NaN where undefined."""
        return cls.of_ratio(np.nan_to_num(scores), ~np.isnan(scores), patients, limits)

    @classmethod
    def of_function(
        cls,
        function: Callable[..., Array],
        columns: Sequence[Array],
        patients: Patients,
        limits: Interval,
    ) -> "Estimates":
        """Estimates one metric that is a smooth function of the means of some per-case values."""
        sums = patients.total(np.column_stack([np.ones(len(columns[0])), *columns]))
        total, count = sums.sum(0, keepdims=True), len(sums)
        value, left_out = (
            function(*ratio(part[:, 1:], part[:, :1]).T) for part in (total, total - sums)
        )
        deviations = np.nan_to_num(value - left_out)[:, None] * math.sqrt(1 - 1 / count)
        freedom = np.array([max(total[0, 0] ** 2 / (sums[:, 0] @ sums[:, 0]) - 1, 1)])
        return cls(value, deviations, freedom, np.array([count]), limits=limits)

    @classmethod
    def of_proportion(cls, successes: Array, trials: Array, patients: Patients) -> "Estimates":
        """A patient counts as one trial at most, however alike the patients seem."""
        estimates = cls.of_ratio(successes, trials, patients)
        return replace(estimates, max_sample_size=estimates.patients)

    def averaged_with(self, other: "Estimates") -> "Estimates":
        """Returns the mean of two proportions of different cases, such as balanced accuracy."""
        sizes = [part.patients.clip(1) for part in (self, other)]
        return replace(
            self.two_sample(other),
            values=(self.values + other.values) / 2,
            deviations=(self.deviations + other.deviations) / 2,
            max_sample_size=4 / (1 / sizes[0] + 1 / sizes[1]),
        )

    def two_sample(self, other: "Estimates") -> "Estimates":
        """Adds the uncertainty of a second group of cases, with Welch's degrees of freedom."""
        parts = [(part._variances, part.degrees_of_freedom) for part in (self, other)]
        total = self._variances + other._variances
        freedom = ratio(total**2, np.sum([v**2 / degrees for v, degrees in parts], axis=0))
        fewest = np.minimum(self.degrees_of_freedom, other.degrees_of_freedom)
        return replace(
            self,
            deviations=self.deviations + other.deviations,
            degrees_of_freedom=np.fmax(freedom, fewest),
            patients=np.minimum(self.patients, other.patients),
        )

    @cached_property
    def _variances(self) -> Array:
        variances = _sum_of_squares(self.deviations)
        return np.where(variances > ROUNDING**2, variances, 0)

    @cached_property
    def _sample_sizes(self) -> Array:
        """Returns Korn and Graubard's effective sample sizes, for a metric from 0 to 1."""
        values, t = self.values, _t(self.degrees_of_freedom)
        observed = ratio(values * (1 - values) * (_t(np.inf) / t) ** 2, self._variances)
        if self.max_sample_size is None:
            return np.where(observed > 0, observed, self.patients)
        return np.fmin(np.where(observed > 0, observed, np.nan), self.max_sample_size)

    @cached_property
    def _bounds(self) -> Array:
        """Returns (2, labels) bounds. A mean of scores gets the wider of two intervals."""
        if self.max_sample_size is not None:
            return _clopper_pearson(self.values, self._sample_sizes)
        errors, t = np.sqrt(self._variances), _t(self.degrees_of_freedom)
        third_moments = np.einsum("pl,pl,pl->l", *[self.deviations] * 3)
        # This factor makes the sample skewness unbiased.
        unbiased = ratio(np.sqrt(self.patients * (self.patients - 1)), self.patients - 2)
        skew = np.nan_to_num(ratio(third_moments, errors**3) * unbiased) / 6
        low = self.values - errors * np.maximum(t, _willink(t, skew))
        high = self.values + errors * np.maximum(t, _willink(t, -skew))
        if self.limits == UNIT:
            exact_low, exact_high = _clopper_pearson(self.values, self._sample_sizes)
            low, high = np.minimum(low, exact_low), np.maximum(high, exact_high)
        return np.clip([low, high], *self.limits)

    @cached_property
    def _has_interval(self) -> Array:
        is_informative = (self._variances > 0) | (self.limits == UNIT)
        return (self.patients >= MIN_PATIENTS) & is_informative

    def by_label(self) -> list[Estimate | None]:
        sizes = self.max_sample_size
        resolutions = np.zeros(len(self.values)) if sizes is None else 1 / sizes.clip(1)
        rows = zip(self.values.tolist(), *self._bounds.tolist(), self._has_interval, strict=True)
        return [
            None
            if math.isnan(mean)
            else Estimate(
                mean,
                (low, high) if shown else None,
                self.limits,
                self.deviations[:, label],
                float(self.degrees_of_freedom[label]),
                float(resolutions[label]),
            )
            for label, (mean, low, high, shown) in enumerate(rows)
        ]

    def macro(self) -> Estimate | None:
        """Averages over the defined labels. It has an interval if half of them do."""
        if not (defined := np.isfinite(self.values)).any():
            return None
        weights = defined / defined.sum()
        freedom = np.average(
            self.degrees_of_freedom, weights=(self._variances + ROUNDING**2) * weights
        )
        average = Estimates(
            np.nanmean(self.values, keepdims=True),
            self.deviations @ weights[:, None],
            np.array([freedom]),
            self.patients.max(keepdims=True),
            limits=self.limits,
        )
        resolution = 0.0
        if self.max_sample_size is not None:
            average = replace(average, max_sample_size=self._macro_sample_size(weights))
            resolution = float(np.linalg.norm(weights / self.max_sample_size.clip(1)))
        [[low], [high]] = average._bounds.tolist()
        has_interval = 2 * (self._has_interval & defined).sum() >= defined.sum()
        return Estimate(
            average.values.item(),
            (low, high) if has_interval else None,
            self.limits,
            average.deviations[:, 0],
            float(freedom),
            resolution,
        )

    def _macro_sample_size(self, weights: Array) -> Array:
        """Combines the labels' sample sizes. Their errors correlate as their jackknife terms do."""
        sizes = self._sample_sizes.clip(ROUNDING)
        if self.are_repeats:
            return sizes.min(keepdims=True)
        # Half a success and half a failure give a variance also to a label without any error.
        smoothed = np.nan_to_num((self.values * sizes + 0.5) / (sizes + 1))
        errors = weights * np.sqrt(smoothed * (1 - smoothed) / sizes)
        correlated = self.deviations @ np.nan_to_num(ratio(errors, np.sqrt(self._variances)))
        variance = correlated @ correlated + errors**2 @ (self._variances == 0)
        # The errors of labels that exclude each other can cancel out.
        variance = max(variance, ROUNDING)
        return np.array([(weights @ smoothed) * (1 - weights @ smoothed) / variance])


def _sum_of_squares(values: Array) -> Array:
    return np.einsum("pl,pl->l", values, values)


def _t(degrees_of_freedom: Real) -> Real:
    return stdtrit(degrees_of_freedom, 1 - TAIL)


def _willink(t: Array, skew: Array) -> Array:
    """Returns how many standard errors the lower bound of a skewed mean lies below it."""
    skew = np.where(abs(skew) > ROUNDING, skew, ROUNDING)
    return (np.cbrt(1 + 6 * skew * (t - skew)) - 1) / (2 * skew)


def _clopper_pearson(proportion: Array, size: Array) -> Array:
    successes, failures = proportion * size, (1 - proportion) * size
    low = betaincinv(successes, failures + 1, TAIL)
    high = betaincinv(successes + 1, failures, 1 - TAIL)
    return np.array([np.where(successes > 0, low, 0), np.where(failures > 0, high, 1)])


def estimate(
    scores: Array, patients: Sequence[Hashable], limits: Interval = UNIT
) -> Estimate | None:
    """Returns the macro average of (cases, labels) scores, which are NaN where undefined."""
    return Estimates.of_mean(scores, Patients(patients), limits).macro()


def means_of(estimates: Mapping[str, Estimate | None]) -> dict[str, float]:
    return {name: value.mean for name, value in estimates.items() if value}


def intervals_of(estimates: Mapping[str, Estimate | None]) -> dict[str, Interval]:
    """A metric without a confidence interval gets its whole range, if that is finite."""
    defined = {name: value for name, value in estimates.items() if value}
    intervals = {name: e.interval or WholeRange(e.limits) for name, e in defined.items()}
    return {name: bounds for name, bounds in intervals.items() if np.isfinite(bounds).all()}


def with_interval(estimate: Estimate | None, decimals: int = 3, sign: str = "") -> str:
    if estimate is None:
        return "undefined"
    style = f"{sign}.{decimals}f"
    if estimate.interval is None:
        return f"{estimate.mean:{style}} (no interval)"
    low, high = estimate.interval
    return f"{estimate.mean:{style}} ({low:{style}} to {high:{style}})"
