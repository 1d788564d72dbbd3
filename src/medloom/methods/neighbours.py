"""Where the images have labels: how well each validation image's nearest neighbours vote."""

import math
from collections.abc import Sequence

import numpy as np

from medloom.data.classes import UNCERTAIN
from medloom.data.preprocessing.images import CachedImage
from medloom.engine.batches import evenly_spaced
from medloom.engine.method import Validation
from medloom.io.volume import Array
from medloom.methods import encoders
from medloom.methods.training import TrainingData
from medloom.tasks.features import Embedder
from medloom.tasks.intervals import with_interval
from medloom.tasks.label_metrics import Predictions
from medloom.tasks.probes import nearest_neighbours

KNN_SCORES = {"auroc": "kNN AUROC", "balanced_accuracy": "kNN balanced accuracy"}
MOST_VOTERS_PER_CASE = 50
"""Training images that are embedded for each validation image, which bounds the cost."""
MOST_CLASSES = 100
"""More sub-folders than this are patients rather than classes."""


class Neighbours:
    def __init__(self, data: TrainingData[CachedImage]) -> None:
        self.data, self.classes = data, data.classes

    def validate(self, embedder: Embedder, cases: Sequence[int], features: Array) -> Validation:
        """`features` are those of the validation `cases`."""
        enough = (1 if self.classes.multi_label else 2) <= len(self.classes.names) <= MOST_CLASSES
        if not (enough and (self.data.val_truth[cases] == 1).any()):
            return Validation({}, {case: {} for case in cases})
        voters = np.flatnonzero((self.data.train_truth != UNCERTAIN).any(1))
        per_case = min(MOST_VOTERS_PER_CASE, len(voters) / len(self.data.val))
        voters = voters[evenly_spaced(len(voters), math.ceil(per_case * len(cases)))]
        known = encoders.features_of(embedder, [self.data.train[case] for case in voters.tolist()])
        votes = nearest_neighbours(known, self.data.train_truth[voters], features, self.classes)

        scores = Predictions(self.classes, votes, self.data.val_truth[cases]).overall()
        names = [f"knn/{name}" for name in self.classes.names]
        rows = (dict(zip(names, row, strict=True)) for row in votes.tolist())
        return Validation(
            {f"knn_{name}": scores[name] for name in KNN_SCORES if name in scores},
            dict(zip(cases, rows, strict=True)),
        )

    def with_intervals(self, validation: Validation) -> dict[str, str]:
        whole = self.data.predictions(validation).estimates(self.data.patients(validation))[0]
        return {heading: with_interval(whole[name]) for name, heading in KNN_SCORES.items()}
