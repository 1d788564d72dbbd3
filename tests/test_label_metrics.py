"""Checks classification metrics, probes and losses against scikit-learn and hand calculations."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.preprocessing import StandardScaler

from medloom.data.labels import Classes
from medloom.methods.classify.method import label_loss, log_priors
from medloom.tasks.classification.metrics import Predictions
from medloom.tasks.embedding.probes import linear_probe, nearest_neighbours
from medloom.tasks.intervals import Patients, means_of

MULTI_CLASS, MULTI_LABEL = (Classes(("a", "b", "c"), multi_label) for multi_label in (False, True))


@given(st.integers(0, 10**6))
def test_multi_class_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    labels = np.r_[0, 1, 2, rng.integers(3, size=20)]
    votes = rng.integers(1, 4, (23, 3))  # so that many probabilities tie
    probs, truth = votes / votes.sum(1, keepdims=True), np.eye(3, dtype=int)[labels]

    overall, *by_class = map(
        means_of, Predictions.of(MULTI_CLASS, probs, truth).estimates(range(23))
    )

    chosen = probs.argmax(1)
    assert [*map(overall.get, ("auroc", "accuracy", "balanced_accuracy", "average_precision"))] == (
        pytest.approx(
            [
                metrics.roc_auc_score(truth, probs),
                metrics.accuracy_score(labels, chosen),
                metrics.balanced_accuracy_score(labels, chosen),
                metrics.average_precision_score(truth, probs),
            ]
        )
    )
    for n, scores in enumerate(by_class):
        (tn, fp), (fn, tp) = metrics.confusion_matrix(labels == n, chosen == n)
        expected = {
            "auroc": metrics.roc_auc_score(truth[:, n], probs[:, n]),
            "sensitivity": tp / (tp + fn),
            "specificity": tn / (tn + fp),
            "f1": metrics.f1_score(labels == n, chosen == n),
            "brier": metrics.brier_score_loss(truth[:, n], probs[:, n]),
        }
        expected |= {"ppv": tp / (tp + fp), "npv": tn / (tn + fn)} if 0 < tp + fp < 23 else {}
        assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_the_calibration_error_matches_a_hand_calculation():
    probs = np.array([[0.95, 0.05, 0]] * 2 + [[0.25, 0.65, 0.1]] * 2)
    estimates = Predictions.of(MULTI_CLASS, probs, np.eye(3)[[0, 1, 1, 1]]).estimates(range(4))
    errors = [(0.45 + 0.35) / 2, (0.45 + 0.25) / 2, (0.45 + 0.35) / 2, 0.05]
    assert [row["ece"].mean for row in estimates] == pytest.approx(errors)


def test_a_patient_gets_the_mean_probability_and_the_majority_vote():
    probs = np.array([[0.6], [0.6], [0.0], [0.9], [0.2], [0.7], [0.1]])
    truth = np.array([[1], [1], [1], [0], [0], [1], [0]])
    cases = Predictions.of(Classes(("a",), True), probs, truth)
    patients = cases.by_patient(Patients("aaabbcc"))
    assert patients.probabilities[:, 0] == pytest.approx([0.4, 0.55, 0.4])
    assert patients.truth[:, 0].tolist() == [1, 0, -1] and patients.chosen[0, 0]


@given(st.integers(0, 10**6))
def test_uncertain_labels_and_unscorable_classes_are_excluded(seed):
    rng = np.random.default_rng(seed)
    truth, probs = rng.integers(-1, 2, (30, 3)), rng.random((30, 3))
    truth[:2], truth[:, 2] = [[0], [1]], -1

    scores = Predictions.of(MULTI_LABEL, probs, truth).overall()

    known = [
        (labels[labels >= 0], column[labels >= 0])
        for labels, column in zip(truth.T[:2], probs.T[:2], strict=True)
    ]
    assert scores["auroc"] == pytest.approx(
        np.mean([metrics.roc_auc_score(*pair) for pair in known])
    )
    balanced = [metrics.balanced_accuracy_score(labels, column >= 0.5) for labels, column in known]
    assert scores["balanced_accuracy"] == pytest.approx(np.mean(balanced))


def test_more_images_of_the_same_patients_do_not_narrow_an_interval():
    rng = np.random.default_rng(0)
    truth, probs = np.eye(3, dtype=int)[rng.integers(3, size=200)], rng.dirichlet([1] * 3, 200)

    def width(copies, patients):
        repeated = Predictions.of(MULTI_CLASS, probs.repeat(copies, 0), truth.repeat(copies, 0))
        return np.diff(repeated.estimates(patients)[0]["accuracy"].interval)[0]

    accuracy = (probs.argmax(1) == truth.argmax(1)).mean()
    assert width(1, range(200)) == pytest.approx(
        3.92 * (accuracy * (1 - accuracy) / 200) ** 0.5, rel=0.1
    )
    assert width(4, np.arange(800) // 4) == pytest.approx(width(1, range(200)))
    assert width(4, range(800)) < 0.6 * width(1, range(200))


def test_a_class_with_few_patients_gets_no_confidence_interval():
    probs = np.random.default_rng(0).dirichlet([1] * 3, 40)
    for labels, missing in [([0] * 2 + [1, 2] * 19, [1]), ([0, 0, 1, 1] + [2] * 36, [0, 1, 2, 3])]:
        predictions = Predictions.of(MULTI_CLASS, probs, np.eye(3, dtype=int)[labels])
        estimates = predictions.estimates(range(40))
        assert [n for n, row in enumerate(estimates) if not row["auroc"].interval] == missing


def test_knn_uses_class_balanced_similarity_weighted_votes():
    rng = np.random.default_rng(0)
    train, new, labels = rng.normal(size=(50, 4)), rng.normal(size=(7, 4)), rng.integers(3, size=50)
    probs = nearest_neighbours(train, np.eye(3, dtype=int)[labels], new, MULTI_CLASS)
    for actual, cosines in zip(probs, metrics.pairwise.cosine_similarity(new, train), strict=True):
        votes = np.zeros(3)
        for index in np.argsort(-cosines)[:20]:
            votes[labels[index]] += np.exp(cosines[index] / 0.07) / (labels == labels[index]).sum()
        assert actual == pytest.approx(votes / votes.sum())


def test_the_linear_probe_matches_a_scikit_learn_grid_search():
    rng = np.random.default_rng(0)
    labels, patients = rng.choice(3, 150, p=[0.6, 0.3, 0.1]), np.arange(150) // 2
    features = (rng.normal(size=(150, 30)) + np.eye(30)[labels]) @ rng.normal(size=(30, 30))
    actual = linear_probe(
        features, np.eye(3, dtype=int)[labels], patients, features[:9], MULTI_CLASS
    )

    standardised = StandardScaler().fit_transform(features)
    search = GridSearchCV(
        LogisticRegression(class_weight="balanced", max_iter=500),
        {"C": [0.001, 0.01, 0.1, 1]},
        scoring="roc_auc_ovr",
        cv=GroupKFold(3),
    ).fit(standardised, labels, groups=patients)
    np.testing.assert_allclose(actual, search.predict_proba(standardised[:9]), atol=1e-4)


def test_an_uncertain_label_gives_no_loss_and_no_gradient():
    logits = torch.tensor([[0.0, 5, -3]], requires_grad=True)
    loss = label_loss(logits, torch.tensor([[1, -1, 0]]), multi_label=True)
    loss.backward()
    assert loss.item() == pytest.approx(np.log(2) + np.log1p(np.exp(-3)))
    assert logits.grad[0, 1] == 0


@pytest.mark.parametrize("multi_label", [False, True])
def test_balanced_logits_are_uniform_for_an_uninformative_input(multi_label):
    truth = np.eye(3, dtype=int)[[0] * 7 + [1] * 2 + [2]]
    uniform = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    logits = (uniform + torch.from_numpy(log_priors(truth, multi_label))).expand(10, 3)
    label_loss(logits, torch.from_numpy(truth), multi_label).backward()
    assert uniform.grad.abs().max() < 1e-12
