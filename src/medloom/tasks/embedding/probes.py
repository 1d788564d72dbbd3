"""How much an encoder's features say about labels, without changing the encoder."""

import warnings
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from medloom.core import ranks
from medloom.data.classes import UNCERTAIN, Classes
from medloom.data.preprocessing.base import Cached
from medloom.inference.model import LoadedModel
from medloom.io.volume import Array
from medloom.tasks.bootstrap import numbered, ratio
from medloom.tasks.classification.metrics import Predictions

NEIGHBOURS = 20
TEMPERATURE = 0.07
STRENGTHS = (0.001, 0.01, 0.1, 1)
"""scikit-learn's C: the larger, the weaker the penalty."""
USUAL_STRENGTH = 0.1
FOLDS = 3
MIN_RELATIVE_SPREAD = 1e-4
BATCH_NORM_IMAGES = 512
BATCH_NORM_BATCH = 32


def nearest_neighbours(train: Array, truth: Array, new: Array, classes: Classes) -> Array:
    """(new, classes) probabilities, from votes that are divided by each class's training count."""
    train, new = (own / np.linalg.norm(own, axis=1)[:, None].clip(1e-12) for own in (train, new))
    count = min(NEIGHBOURS, len(train))
    shares = np.stack([(truth == mark) / (truth == mark).sum(0).clip(1) for mark in (1, 0)], axis=1)
    votes = []
    for part in np.array_split(new, 1 + len(new) // 256):
        cosines = part.astype(float) @ train.T
        nearest = np.argpartition(-cosines, count - 1, axis=1)[:, :count]
        weights = np.exp(np.take_along_axis(cosines, nearest, axis=1) / TEMPERATURE)
        votes.append(np.einsum("nk,nkmc->nmc", weights, shares[nearest]))
    pro, contra = np.concatenate(votes).swapaxes(0, 1)
    total = pro + contra if classes.multi_label else pro.sum(1, keepdims=True)
    return np.nan_to_num(ratio(pro, total))


def linear_probe(
    train: Array, truth: Array, patients: Sequence[Hashable], new: Array, classes: Classes
) -> Array:
    """(new, classes) probabilities of a class-balanced logistic regression.

    Its strength is chosen by cross-validation over the training patients.
    """
    from sklearn.model_selection import GroupKFold

    mean, std = train.mean(0), train.std(0)
    train, new = ((own - mean) / np.where(std > 0, std, 1) for own in (train, new))
    groups = numbered(patients)
    folds = [*GroupKFold(FOLDS).split(train, groups=groups)] if len(set(groups)) >= FOLDS else []

    def held_out_auroc(strength: float) -> float:
        return sum(
            Predictions(
                classes, _fit(train[fit], truth[fit], train[held], classes, strength), truth[held]
            )
            .overall()
            .get("auroc", 0)
            for fit, held in folds
        )

    best = max(STRENGTHS, key=lambda own: (held_out_auroc(own), own == USUAL_STRENGTH))
    return _fit(train, truth, new, classes, best)


def _fit(train: Array, truth: Array, new: Array, classes: Classes, strength: float) -> Array:
    if not classes.multi_label:
        return _regress(train, truth.argmax(1), new, truth.shape[1], strength)
    findings = [
        _regress(train[marks != UNCERTAIN], marks[marks != UNCERTAIN], new, 2, strength)[:, 1]
        for marks in truth.T
    ]
    return np.stack(findings, axis=1)


def _regress(train: Array, labels: Array, new: Array, count: int, strength: float) -> Array:
    """A label that no training case has gets no probability."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    probabilities, seen = np.zeros((len(new), count)), np.unique(labels)
    probabilities[:, seen] = 1
    if len(seen) > 1:
        model = LogisticRegression(C=strength, class_weight="balanced", max_iter=500)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            probabilities[:, seen] = model.fit(train, labels).predict_proba(new)
    return probabilities


def are_alike(features: Array) -> bool:
    """Whether (N, D) features differ by little more than their rounding."""
    return bool(
        np.linalg.norm(features.std(0)) <= MIN_RELATIVE_SPREAD * np.linalg.norm(features[0])
    )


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
