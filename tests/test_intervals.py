"""Confidence intervals, against SciPy, a plain jackknife and short simulations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from medloom.data.labels import Classes
from medloom.tasks.classification.metrics import Predictions
from medloom.tasks.intervals import NON_NEGATIVE, Estimates, Patients, estimate, over_seeds

FINDING = Classes(("a",), multi_label=True)


def mean_of(scores, limits=(0, 1)):
    return estimate(np.array(scores, float)[:, None], range(len(scores)), limits)


def finding(scores, truth):
    return Predictions.of(FINDING, np.array(scores)[:, None], np.array(truth)[:, None])


@pytest.mark.parametrize(("successes", "trials"), [(0, 5), (7, 7), (3, 40), (120, 200)])
def test_a_proportion_has_nearly_the_exact_binomial_interval(successes, trials):
    hits = (np.arange(trials) < successes)[:, None]
    result = Estimates.of_proportion(hits, np.ones_like(hits), Patients(range(trials))).macro()
    exact = stats.binomtest(successes, trials).proportion_ci()
    assert result.interval == pytest.approx(tuple(exact), abs=0.012)
    assert result.interval[0] <= exact.low + 1e-9 and result.interval[1] >= exact.high - 1e-9


def test_symmetric_scores_have_the_t_interval_and_an_outlier_widens_its_side():
    scores = [20, 21, 22, 23, 24]
    expected = stats.ttest_1samp(scores, 0).confidence_interval()
    assert mean_of(scores, NON_NEGATIVE).interval == pytest.approx(tuple(expected), rel=1e-6)
    scores = [0.9, 0.91, 0.88, 0.9, 0.92, 0.5]
    assert (
        mean_of(scores).interval[0] < stats.ttest_1samp(scores, 0).confidence_interval().low - 0.1
    )


@given(st.integers(0, 10**6))
def test_the_variance_of_a_mean_is_that_of_leaving_out_each_patient(seed):
    rng = np.random.default_rng(seed)
    scores, patients = rng.random(30), np.r_[range(8), rng.integers(8, size=22)]
    left_out = np.array([scores[patients != patient].mean() for patient in range(8)])
    deviations = estimate(scores[:, None], patients.tolist()).deviations
    assert deviations @ deviations == pytest.approx(7 / 8 * ((left_out - scores.mean()) ** 2).sum())


@given(st.integers(0, 10**6))
def test_the_variance_of_an_auroc_is_delong_s(seed):
    rng = np.random.default_rng(seed)
    truth = rng.permutation(np.arange(25) < 7).astype(int)
    scores = (rng.integers(6, size=25) + truth) / 7
    wins = np.sign(scores[truth == 1, None] - scores[truth == 0]) / 2 + 0.5
    expected = wins.mean(1).var(ddof=1) / 7 + wins.mean(0).var(ddof=1) / 18
    deviations = finding(scores, truth).auroc(Patients(range(25))).macro().deviations
    assert deviations @ deviations == pytest.approx(expected)


def test_the_error_of_an_average_precision_is_close_to_a_plain_jackknife_s():
    rng = np.random.default_rng(0)
    truth = (rng.random(150) < 0.4).astype(int)
    scores = stats.norm.cdf(rng.normal(truth))
    left_out = [
        metrics.average_precision_score(np.delete(truth, n), np.delete(scores, n))
        for n in range(150)
    ]
    result = finding(scores, truth).estimates(range(150))[0]["average_precision"]
    assert np.linalg.norm(result.deviations) == pytest.approx(np.std(left_out) * 149**0.5, rel=0.1)


def test_more_scans_of_the_same_patients_do_not_narrow_an_interval():
    scores = np.random.default_rng(0).uniform(0.5, 1, 12)
    repeated = estimate(scores.repeat(9)[:, None], np.arange(12).repeat(9).tolist())
    assert repeated.interval == pytest.approx(mean_of(scores).interval)


def test_a_perfect_score_on_few_patients_is_not_certain():
    assert mean_of([1] * 5).interval == pytest.approx((0.025 ** (1 / 5), 1))
    separated = finding(np.linspace(1, 0, 10), [1] * 5 + [0] * 5).estimates(range(10))[0]["auroc"]
    assert separated.mean == 1 and separated.interval[0] < 0.7


def test_there_is_no_interval_below_five_patients_or_without_any_spread():
    assert mean_of([0.8, 0.9, 0.7, 0.85]).interval is None
    assert mean_of([0] * 20, NON_NEGATIVE).interval is None
    few = finding(np.linspace(1, 0, 40), [1] * 4 + [0] * 36)
    assert few.estimates(range(40))[0]["auroc"].interval is None
    assert "fewer than 5" in few.caveat(range(40))


def test_intervals_of_five_patients_or_five_positives_cover_the_truth():
    rng, patients, repeats = np.random.default_rng(0), Patients(range(55)), 1000
    dice = Estimates.of_mean(rng.beta(8, 1, (5, repeats)), Patients(range(5)))
    truth = np.broadcast_to((np.arange(55) < 5)[:, None], (55, repeats)).astype(int)
    scores = stats.norm.cdf(rng.normal(truth * stats.norm.ppf(0.85) * 2**0.5))
    auroc = Predictions(FINDING, scores, truth, truth).auroc(patients)
    for studies, true_value in ((dice, 8 / 9), (auroc, 0.85)):
        low, high = np.array([study.interval for study in studies.by_label()]).T
        assert np.mean((low <= true_value) & (true_value <= high)) > 0.93
        assert np.median(high - low) < 0.45


def test_a_difference_of_means_has_the_paired_t_interval():
    rng = np.random.default_rng(0)
    first = rng.uniform(0.3, 0.9, 9)
    second = first + rng.normal(0.02, 0.01, 9)
    difference = mean_of(second).minus(mean_of(first))
    expected = stats.ttest_rel(second, first).confidence_interval()
    assert difference.interval == pytest.approx(tuple(expected))
    assert (difference.verdict(), difference.verdict(higher_is_better=False)) == ("better", "worse")
    assert mean_of(first).minus(mean_of(first)).verdict() == "unclear"


def test_seeds_that_differ_only_by_a_constant_give_the_t_interval_over_seeds():
    scores, gains = np.random.default_rng(0).uniform(0.3, 0.8, 30), [0.05, -0.03, 0.02, 0.01]
    result = over_seeds([mean_of(scores + gain).minus(mean_of(scores)) for gain in gains])
    assert result.interval == pytest.approx(
        tuple(stats.ttest_1samp(gains, 0).confidence_interval())
    )


def test_seeds_that_agree_leave_the_interval_over_patients():
    once = mean_of(np.random.default_rng(0).beta(8, 2, 12))
    assert over_seeds([once] * 3).interval == pytest.approx(once.interval)
