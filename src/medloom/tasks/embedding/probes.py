"""Evaluates a frozen encoder with a k-nearest-neighbour (kNN) classifier or a linear probe."""

import math
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from medloom.core import ranks
from medloom.data.labels import UNCERTAIN, Classes
from medloom.data.preprocessing.base import Cached
from medloom.data.training_data import TrainingData
from medloom.engine.batches import evenly_spaced
from medloom.engine.method import Validation
from medloom.inference.model import LoadedModel
from medloom.inference.predictor import embed_cached
from medloom.io.volume import Array
from medloom.tasks.classification.metrics import Predictions
from medloom.tasks.intervals import Patients, group_indices, ratio, with_interval

NEIGHBOURS = 20
TEMPERATURE = 0.07
C_VALUES = (0.001, 0.01, 0.1, 1)
"""The values of scikit-learn's C, the inverse regularisation strength, that are tried."""
DEFAULT_C = 0.1
RIDGE_PENALTIES = (0.001, 0.01, 0.1, 1, 10)
"""As multiples of the number of features."""
FOLDS = 3
MIN_RELATIVE_SPREAD = 1e-4
BATCH_NORM_IMAGES = 512
BATCH_NORM_BATCH = 32
KNN_METRICS = {"auroc": "kNN AUROC", "balanced_accuracy": "kNN balanced accuracy"}
MAX_NEIGHBOURS_PER_CASE = 50
"""How many training images are embedded for each validation image, which bounds the cost."""
MAX_CLASSES = 100
"""More sub-folders than this are patients rather than classes."""


def nearest_neighbours(train: Array, truth: Array, test: Array, classes: Classes) -> Array:
    """Returns (test, classes) kNN probabilities. Votes are divided by each class's frequency."""
    train, test = (x / np.linalg.norm(x, axis=1)[:, None].clip(1e-12) for x in (train, test))
    count = min(NEIGHBOURS, len(train))
    class_weights = np.stack([(truth == n) / (truth == n).sum(0).clip(1) for n in (1, 0)], axis=1)
    votes = []
    for chunk in np.array_split(test, 1 + len(test) // 256):
        cosines = chunk.astype(float) @ train.T
        nearest = np.argpartition(-cosines, count - 1, axis=1)[:, :count]
        weights = np.exp(np.take_along_axis(cosines, nearest, axis=1) / TEMPERATURE)
        votes.append(np.einsum("nk,nkmc->nmc", weights, class_weights[nearest]))
    positive, negative = np.concatenate(votes).swapaxes(0, 1)
    total = positive + negative if classes.multi_label else positive.sum(1, keepdims=True)
    return np.nan_to_num(ratio(positive, total))


def linear_probe(
    train: Array, truth: Array, patients: Sequence[Hashable], test: Array, classes: Classes
) -> Array:
    """Returns the (test, classes) probabilities of a class-balanced logistic regression.

    Its regularisation strength is chosen by cross-validation over the training patients.
    """
    (train, test), folds = _standardised(train, test), _folds(patients)

    def auroc(c: float, fit: Array, held_out: Array) -> float:
        probabilities = _fit(train[fit], truth[fit], train[held_out], classes, c)
        predictions = Predictions.of(classes, probabilities, truth[held_out])
        mean = predictions.auroc(Patients(held_out.tolist())).macro()
        return mean.mean if mean else 0

    best = max(C_VALUES, key=lambda c: (sum(auroc(c, *fold) for fold in folds), c == DEFAULT_C))
    return _fit(train, truth, test, classes, best)


def ridge_probe(train: Array, values: Array, patients: Sequence[Hashable], test: Array) -> Array:
    """Returns the test values of a ridge regression, whose penalty is cross-validated."""
    from sklearn.linear_model import RidgeCV

    penalties = np.multiply(RIDGE_PENALTIES, train.shape[1])
    train, test = _standardised(train, test)
    model = RidgeCV(penalties, cv=_folds(patients) or None, scoring="neg_mean_squared_error")
    return model.fit(train, values).predict(test)


def _standardised(train: Array, test: Array) -> tuple[Array, Array]:
    mean, std = train.mean(0), train.std(0)
    train, test = ((x - mean) / np.where(std > 0, std, 1) for x in (train, test))
    if len(train) >= train.shape[1]:
        return train, test
    # Penalised weights lie in the span of the training cases, where the fit is much faster.
    basis = np.linalg.qr(train.T)[0]
    return train @ basis, test @ basis


def _folds(patients: Sequence[Hashable]) -> list[tuple[Array, Array]]:
    from sklearn.model_selection import GroupKFold

    groups = group_indices(patients)
    return [*GroupKFold(FOLDS).split(groups, groups=groups)] if len({*groups}) >= FOLDS else []


def _fit(train: Array, truth: Array, test: Array, classes: Classes, c: float) -> Array:
    if not classes.multi_label:
        return _regress(train, truth.argmax(1), test, truth.shape[1], c)
    by_label = [
        _regress(train[column != UNCERTAIN], column[column != UNCERTAIN], test, 2, c)[:, 1]
        for column in truth.T
    ]
    return np.stack(by_label, axis=1)


def _regress(train: Array, labels: Array, test: Array, count: int, c: float) -> Array:
    """A label that no training case has gets the probability 0."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    probabilities, seen = np.zeros((len(test), count)), np.unique(labels)
    probabilities[:, seen] = 1
    if len(seen) > 1:
        model = LogisticRegression(C=c, class_weight="balanced", max_iter=500)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            probabilities[:, seen] = model.fit(train, labels).predict_proba(test)
    return probabilities


def is_collapsed(features: Array) -> bool:
    """Returns whether (N, D) features differ by little more than rounding error."""
    spread = np.linalg.norm(features.std(0))
    return bool(spread <= MIN_RELATIVE_SPREAD * np.linalg.norm(features[0]))


def estimate_batch_norm(model: LoadedModel, cases: Sequence[Cached]) -> None:
    """Gives a random encoder's batch norms the data's statistics, or it would be unfairly weak."""
    count = min(BATCH_NORM_IMAGES, max(len(cases), 2, ranks.world_size()))
    batches = max(1, count // max(BATCH_NORM_BATCH, ranks.world_size()))
    indices = np.arange(count) * len(cases) // count

    def batch(number: int) -> Tensor:
        # The batches are interleaved, because a table may be sorted by class.
        local = np.array_split(indices[number::batches], ranks.world_size())[ranks.rank()]
        arrays = (cases[index].as_input().array for index in local)
        return model.preprocessor.as_batch(arrays, model.weight)

    # It reads no batch if the encoder has no batch norm.
    torch.optim.swa_utils.update_bn(map(batch, range(batches)), model.encoder.module)


def validate_knn(
    model: LoadedModel, data: TrainingData[Any], cases: Sequence[int], features: Array
) -> Validation:
    """`features` are the embeddings of the validation `cases`."""
    classes, truth = data.classes, data.val_truth[cases]
    has_classes = (1 if classes.multi_label else 2) <= len(classes.names) <= MAX_CLASSES
    if not (has_classes and (truth == 1).any()):
        return Validation({}, {case: {} for case in cases})
    labelled = np.flatnonzero((data.train_truth != UNCERTAIN).any(1))
    per_case = min(MAX_NEIGHBOURS_PER_CASE, len(labelled) / len(data.val))
    bank = labelled[evenly_spaced(len(labelled), math.ceil(per_case * len(cases)))]
    bank_features = embed_cached(model, [data.train[case] for case in bank.tolist()])
    votes = nearest_neighbours(bank_features, data.train_truth[bank], features, classes)
    metrics = Predictions.of(classes, votes, truth).overall()
    columns = [f"knn/{name}" for name in classes.names]
    rows = (dict(zip(columns, row, strict=True)) for row in votes.tolist())
    return Validation(
        {f"knn_{name}": metrics[name] for name in KNN_METRICS if name in metrics},
        dict(zip(cases, rows, strict=True)),
        [*votes],
    )


def knn_with_intervals(data: TrainingData[Any], validation: Validation) -> dict[str, str]:
    cases = [*validation.by_case]
    predictions = Predictions.of(data.classes, np.array(validation.details), data.val_truth[cases])
    overall = predictions.estimates([data.val[case].checked.case.patient_key for case in cases])[0]
    return {heading: with_interval(overall[name]) for name, heading in KNN_METRICS.items()}
