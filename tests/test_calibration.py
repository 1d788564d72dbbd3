"""Calibration and operating thresholds: their fit, and their way from `val` to every output."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from medloom.data.labels import Classes
from medloom.tasks.classification.calibration import Calibration, cross_fitted
from medloom.tasks.classification.metrics import Predictions

FINDING = Classes(("a",), multi_label=True)


def rare_finding(seed, count, signal=1.5):
    """A finding of about 10% prevalence, to which the model gives about 50%."""
    rng = np.random.default_rng(seed)
    truth = (np.arange(count) % 10 == 0).astype(int)[:, None]
    logits = rng.normal(signal * truth) / 3
    return Predictions.of(FINDING, expit(logits), truth), logits


def test_platt_scaling_is_a_logistic_regression_on_the_logits():
    raw, logits = rare_finding(0, 5000)
    fitted = Calibration.fit(raw, range(5000))
    peer = LogisticRegression(C=1e9).fit(logits, raw.truth[:, 0])
    assert fitted(raw.probabilities, FINDING)[:, 0] == pytest.approx(
        peer.predict_proba(logits)[:, 1], abs=0.005
    )


def test_temperature_scaling_recovers_a_known_distortion():
    rng, classes = np.random.default_rng(0), Classes(tuple("abc"), multi_label=False)
    logits = rng.normal(size=(6000, 3)) * 1.5
    true = softmax(logits + np.log([0.8, 0.15, 0.05]), axis=1)
    raw = Predictions.of(classes, softmax(3 * logits, axis=1), rng.multinomial(1, true))
    calibrated = Calibration.fit(raw, range(6000))(raw.probabilities, classes)
    assert abs(calibrated - true).mean() < 0.01


@given(st.integers(0, 10**6), st.sampled_from([-1, 0, 1.5, 9]))
def test_the_ranking_is_kept_and_the_threshold_has_the_best_youden_index(seed, signal):
    raw, _ = rare_finding(seed, 80, signal)
    fitted, truth = Calibration.fit(raw, range(80)), raw.truth[:, 0]
    calibrated = fitted(raw.probabilities, FINDING)[:, 0]
    assert (calibrated.argsort() == raw.probabilities[:, 0].argsort()).all()
    assert calibrated.mean() == pytest.approx(0.1, abs=0.01)
    false, true, _ = metrics.roc_curve(truth, calibrated, drop_intermediate=False)
    youden = metrics.balanced_accuracy_score(truth, calibrated >= fitted.thresholds, adjusted=True)
    assert youden == pytest.approx((true - false)[1:-1].max())


def test_a_label_with_few_positive_patients_is_left_as_it_is():
    raw, _ = rare_finding(0, 80)
    fitted = Calibration.fit(raw, (np.arange(80) // 20).tolist())
    assert not fitted.by_label(["a"]) and fitted.thresholds == 0.5


def test_cross_fitting_removes_the_advantage_of_a_threshold_chosen_on_the_same_cases():
    in_sample, crossed = [], []
    for seed in range(20):
        raw, _ = rare_finding(seed, 100, signal=0)
        fitted = Calibration.fit(raw, range(100))
        chosen = fitted(raw.probabilities, FINDING) >= fitted.thresholds
        in_sample.append(metrics.balanced_accuracy_score(raw.truth, chosen))
        crossed.append(cross_fitted(raw, range(100)).overall()["balanced_accuracy"])
    assert np.mean(in_sample) > 0.57 and np.mean(crossed) == pytest.approx(0.5, abs=0.04)
