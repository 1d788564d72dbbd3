"""The base of all classification tasks, which scores probabilities, reports and writes them."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from medloom.data.cases import Case, Discovered
from medloom.data.labels import Classes
from medloom.data.preprocessing.base import Input
from medloom.engine.method import Scores
from medloom.inference.predictor import Model
from medloom.io.volume import Array
from medloom.report.page import Section
from medloom.tasks.base import PredictionTask
from medloom.tasks.classification.metrics import Predictions, chosen_classes
from medloom.tasks.classification.outputs import write_labels
from medloom.tasks.classification.report import (
    ABOUT_LABEL_METRICS,
    label_sections,
    summarise_labels,
    with_ground_truth,
)
from medloom.tasks.classification.target import ClassTarget
from medloom.tasks.results import Evaluation, PredictResult
from medloom.tasks.targets import Target
from medloom.tasks.tta import average_flipped_labels


@dataclass(frozen=True)
class Prediction:
    probabilities: Array
    """The probability of each class."""
    embedding: Array | None = None
    """It is kept only by a task that also scores retrieval."""


class LabelTask(PredictionTask[Model, Input, Prediction, Prediction]):
    target: ClassVar[Target] = ClassTarget()
    keeps_embeddings = False
    classes: Classes
    """The classes that the models predict."""
    scored_classes: Classes
    """The predicted classes, followed by those that only the ground truth has."""

    @abstractmethod
    def probabilities(self, model: Model, embedding: Array) -> Array: ...

    def predict(self, model: Model, inputs: Sequence[Input]) -> list[Prediction]:
        arrays = [preprocessed.array for preprocessed in inputs]
        embeddings = model.embed(arrays)
        rows = [self.probabilities(model, embedding) for embedding in embeddings]
        if self.options.tta:
            axis = model.preprocessor.left_right_axis + 1
            views = model.embed([np.flip(array, axis).copy() for array in arrays])
            names, multi_label = self.classes.names, self.classes.multi_label
            rows = [
                average_flipped_labels(row, self.probabilities(model, view), names, multi_label)
                for row, view in zip(rows, views, strict=True)
            ]
        return [
            Prediction(row, embedding if self.keeps_embeddings else None)
            for row, embedding in zip(rows, embeddings, strict=True)
        ]

    def average(self, outputs: Sequence[Prediction]) -> Prediction:
        return Prediction(np.mean([output.probabilities for output in outputs], axis=0))

    def chosen(self, probabilities: Array) -> Array:
        """Returns a (cases, classes) matrix that is True for the predicted classes."""
        return chosen_classes(probabilities, self.classes.multi_label)

    def score(self, preprocessed: Input, output: Prediction) -> Prediction:
        return output  # metrics such as AUROC need all cases at once

    def _with_truth(self, cases: Sequence[Case], scores: Sequence[Prediction]) -> Predictions:
        probabilities = np.array([score.probabilities for score in scores])
        return with_ground_truth(self.scored_classes, probabilities, cases)

    def monitor(
        self, cases: Sequence[Case], scores: Sequence[Prediction]
    ) -> tuple[Scores, list[Scores]]:
        columns = [f"probability/{name}" for name in self.classes.names]
        rows = [dict(zip(columns, score.probabilities.tolist(), strict=True)) for score in scores]
        return self._with_truth(cases, scores).overall(), rows

    def summarise(
        self, split: str, cases: Sequence[Case], scores: Sequence[Prediction]
    ) -> Evaluation:
        return summarise_labels(split, cases, self._with_truth(cases, scores))

    def tables(self, evaluation: Evaluation) -> list[Section]:
        return [Section("Scores", ABOUT_LABEL_METRICS, table=evaluation.table)]

    def figures(self, cases: Sequence[Case], scores: Sequence[Prediction]) -> list[Section]:
        predictions, names = self._with_truth(cases, scores), [case.name for case in cases]
        return label_sections(predictions, names, lambda row: self.input_of(cases[row]).array)

    def to_python(self, image: Any, preprocessed: Input, output: Prediction) -> dict[str, float]:
        return dict(zip(self.classes.names, output.probabilities.tolist(), strict=True))

    def write(self, discovered: Discovered, folder: Path, sources: Sequence[str]) -> PredictResult:
        return write_labels(self, self.classes, self.chosen, discovered, folder, sources)
