"""Validating an encoder by a k-nearest-neighbour classifier, where the images have labels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from medloom.data.classes import UNCERTAIN
from medloom.data.training_data import TrainingData
from medloom.engine.batches import evenly_spaced
from medloom.engine.method import Validation
from medloom.inference.model import LoadedModel
from medloom.inference.predictor import embed_cached
from medloom.io.volume import Array
from medloom.tasks.bootstrap import with_interval
from medloom.tasks.classification.metrics import Predictions
from medloom.tasks.embedding.probes import nearest_neighbours

KNN_METRICS = {"auroc": "kNN AUROC", "balanced_accuracy": "kNN balanced accuracy"}
MAX_NEIGHBOURS_PER_CASE = 50
"""How many training images are embedded for each validation image, which bounds the cost."""
MAX_CLASSES = 100
"""More sub-folders than this are patients rather than classes."""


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
    known = embed_cached(model, [data.train[case] for case in bank.tolist()])
    votes = nearest_neighbours(known, data.train_truth[bank], features, classes)
    metrics = Predictions(classes, votes, truth).overall()
    columns = [f"knn/{name}" for name in classes.names]
    rows = (dict(zip(columns, row, strict=True)) for row in votes.tolist())
    return Validation(
        {f"knn_{name}": metrics[name] for name in KNN_METRICS if name in metrics},
        dict(zip(cases, rows, strict=True)),
        [*votes],
    )


def knn_with_intervals(data: TrainingData[Any], validation: Validation) -> dict[str, str]:
    cases = [*validation.by_case]
    predictions = Predictions(data.classes, np.array(validation.details), data.val_truth[cases])
    overall = predictions.estimates([data.val[case].checked.case.patient_key for case in cases])[0]
    return {heading: with_interval(overall[name]) for name, heading in KNN_METRICS.items()}
