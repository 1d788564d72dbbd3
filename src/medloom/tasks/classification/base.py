"""The base of all classification tasks, which scores probabilities, reports and writes them."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from medloom.core.settings import Tree
from medloom.data.cases import Case, Discovered
from medloom.data.labels import Classes
from medloom.data.preprocessing.base import Input
from medloom.engine.method import Scores
from medloom.inference.finite import require_finite
from medloom.inference.predictor import Model
from medloom.io.calibration import LabelCalibration
from medloom.io.volume import Array
from medloom.report.page import Section
from medloom.tasks.base import PredictionTask
from medloom.tasks.classification.calibration import Calibration
from medloom.tasks.classification.figures import label_sections
from medloom.tasks.classification.metrics import Predictions, chosen_classes
from medloom.tasks.classification.outputs import write_labels
from medloom.tasks.classification.report import (
    UNCALIBRATED,
    add_cross_fitted,
    add_thresholds,
    label_tables,
    measure_labels,
    summarise_labels,
    with_ground_truth,
)
from medloom.tasks.classification.target import ClassTarget
from medloom.tasks.novelty import novelty
from medloom.tasks.results import Evaluation, Measure, PredictResult
from medloom.tasks.targets import Target
from medloom.tasks.tta import average_flipped_labels


@dataclass(frozen=True)
class Prediction:
    probabilities: Array
    """The probability of each class."""
    thresholds: Array
    """The operating threshold of each class, from the models that made this prediction."""
    embedding: Array | None = None
    """It is kept only by a task that also scores retrieval."""
    novelty: float | None = None


class LabelTask(PredictionTask[Model, Input, Prediction, Prediction]):
    target: ClassVar[Target] = ClassTarget()
    keeps_embeddings = False
    classes: Classes
    """The classes that the models predict."""
    scored_classes: Classes
    """The predicted classes, followed by those that only the ground truth has."""

    @abstractmethod
    def probabilities(self, model: Model, embedding: Array) -> Array:
        """Returns the calibrated probabilities."""

    def stored_calibration(self, model: Model) -> Sequence[LabelCalibration | None]:
        """Returns the calibration that the model has for each class."""
        return [model.info.calibration.get(name) for name in self.classes.names]

    @cached_property
    def calibrations(self) -> dict[Model, Calibration]:
        members = self.models.members
        return {model: Calibration.of(self.stored_calibration(model)) for model in members}

    @property
    def is_calibrated(self) -> bool:
        return any(calibration.is_fitted.any() for calibration in self.calibrations.values())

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
        require_finite(model, rows)
        thresholds, typical = self.calibrations[model].thresholds, model.info.typical_features
        return [
            Prediction(
                row,
                thresholds,
                embedding if self.keeps_embeddings else None,
                novelty(embedding, typical),
            )
            for row, embedding in zip(rows, embeddings, strict=True)
        ]

    def average(self, outputs: Sequence[Prediction]) -> Prediction:
        pairs = [(output.probabilities, output.thresholds) for output in outputs]
        probabilities, thresholds = np.mean(pairs, axis=0)
        return Prediction(probabilities, thresholds, novelty=outputs[0].novelty)

    def chosen(self, probabilities: Array) -> Array:
        """Returns a (cases, classes) matrix that is True for the ensemble's predictions."""
        thresholds = np.mean([entry.thresholds for entry in self.calibrations.values()], axis=0)
        return chosen_classes(probabilities, self.classes.multi_label, thresholds)

    def score(self, preprocessed: Input, output: Prediction) -> Prediction:
        return output  # metrics such as AUROC need all cases at once

    def _with_truth(self, cases: Sequence[Case], scores: Sequence[Prediction]) -> Predictions:
        probabilities = np.array([score.probabilities for score in scores])
        thresholds = np.array([score.thresholds for score in scores])
        chosen = chosen_classes(probabilities, self.classes.multi_label, thresholds)
        return with_ground_truth(self.scored_classes, cases, probabilities, chosen)

    def fit_postprocessing(
        self, cases: Sequence[Case], scores: Sequence[Prediction]
    ) -> tuple[Sequence[Prediction], Tree]:
        if not self.classes.names:
            return scores, {}
        raw = self._with_truth(cases, scores)
        calibration = Calibration.fit(raw, [case.patient_key for case in cases])
        if not calibration.is_fitted.any():
            return scores, {}
        calibrated = [
            Prediction(row, calibration.thresholds, score.embedding)
            for row, score in zip(calibration(raw.probabilities, raw.classes), scores, strict=True)
        ]
        return calibrated, {"calibration": calibration.by_label(self.classes.names)}

    def monitor(
        self, cases: Sequence[Case], scores: Sequence[Prediction]
    ) -> tuple[Scores, list[Scores]]:
        columns = [f"probability/{name}" for name in self.classes.names]
        rows = [dict(zip(columns, score.probabilities.tolist(), strict=True)) for score in scores]
        return self._with_truth(cases, scores).overall(), rows

    def summarise(
        self, split: str, cases: Sequence[Case], scores: Sequence[Prediction]
    ) -> Evaluation:
        predictions = self._with_truth(cases, scores)
        evaluation = summarise_labels(split, cases, predictions)
        if self.is_calibrated:
            thresholds = np.array([score.thresholds for score in scores])
            add_thresholds(evaluation, cases, predictions, thresholds)
            if fitted_on := sum(case.scan_key in self.models.fitted_on for case in cases):
                add_cross_fitted(evaluation, cases, predictions, fitted_on)
        else:
            evaluation.details.append(Section("Operating thresholds", UNCALIBRATED))
        return evaluation

    def measure(self, cases: Sequence[Case], scores: Sequence[Prediction]) -> Measure:
        return measure_labels(cases, self._with_truth(cases, scores))

    def tables(self, evaluation: Evaluation) -> list[Section]:
        return label_tables(evaluation)

    def figures(self, cases: Sequence[Case], scores: Sequence[Prediction]) -> list[Section]:
        predictions, names = self._with_truth(cases, scores), [case.name for case in cases]
        return label_sections(predictions, names, lambda row: self.input_of(cases[row]).array)

    def to_python(self, image: Any, preprocessed: Input, output: Prediction) -> dict[str, float]:
        return dict(zip(self.classes.names, output.probabilities.tolist(), strict=True))

    def write(self, discovered: Discovered, folder: Path, sources: Sequence[str]) -> PredictResult:
        return write_labels(self, self.classes, self.chosen, discovered, folder, sources)
