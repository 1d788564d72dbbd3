"""Regression with a trained linear head."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from medloom.core.errors import UserError
from medloom.data.cases import Case, Discovered
from medloom.data.labels import Classes
from medloom.data.preprocessing.base import Input
from medloom.engine.method import Scores
from medloom.inference.finite import require_finite
from medloom.inference.model import HeadedModel
from medloom.io.model_folder import ModelInfo
from medloom.io.tables import column_key
from medloom.io.volume import Array
from medloom.networks.heads import Regressor
from medloom.report.page import Section
from medloom.tasks.base import PredictionTask, PrimaryMetric
from medloom.tasks.embedding.probes import ridge_probe
from medloom.tasks.intervals import MIN_PATIENTS, Estimate, means_of
from medloom.tasks.prediction_table import Columns, write_prediction_table
from medloom.tasks.regression.report import (
    measure_values,
    summarise_values,
    value_figures,
    value_metrics,
    value_tables,
)
from medloom.tasks.regression.target import VALUE, ValueTarget, values_of
from medloom.tasks.results import Evaluation, Measure, PredictResult


class RSquared(PrimaryMetric):
    name, title, validation_cases, has_probe = "r2", "R²", 64, True

    def __init__(self, cases: Sequence[Case], classes: Classes) -> None:
        super().__init__(cases, classes)
        if len({*self.patients}) < MIN_PATIENTS:
            raise UserError(
                f"R² cannot rank models on fewer than {MIN_PATIENTS} patients. Hold out more."
            )

    def estimate(self, values: Mapping[str, Array]) -> Estimate | None:
        return value_metrics(self.cases, values[VALUE])["r2"]

    def probe(self, features: Array, cases: Sequence[Case], scored: Array) -> dict[str, Array]:
        patients = [case.patient_key for case in cases]
        return {VALUE: ridge_probe(features, values_of(cases), patients, scored)}


class Regression(PredictionTask[HeadedModel, Input, float, float]):
    name, model_kind, target, output_name = "values", "a regression model", ValueTarget(), VALUE
    flags, primary_metric, model_class = ("tta",), RSquared, HeadedModel

    @torch.no_grad()
    def predict(self, model: HeadedModel, inputs: Sequence[Input]) -> list[float]:
        views = [[preprocessed.array for preprocessed in inputs]]
        if self.options.tta:
            axis = model.preprocessor.left_right_axis + 1
            views.append([np.flip(array, axis).copy() for array in views[0]])
        features = torch.from_numpy(np.mean([*map(model.embed, views)], axis=0)).to(model.weight)
        assert isinstance(model.network, Regressor)
        values = [model.network.value_of(row) for row in features]
        require_finite(model, values)
        return values

    def average(self, outputs: Sequence[float]) -> float:
        return float(np.mean(outputs))

    def score(self, preprocessed: Input, output: float) -> float:
        return output

    def monitor(
        self, cases: Sequence[Case], scores: Sequence[float]
    ) -> tuple[Scores, list[Scores]]:
        return means_of(value_metrics(cases, np.array(scores))), [{VALUE: n} for n in scores]

    def summarise(self, split: str, cases: Sequence[Case], scores: Sequence[float]) -> Evaluation:
        return summarise_values(split, cases, np.array(scores))

    def measure(self, cases: Sequence[Case], scores: Sequence[float]) -> Measure:
        return measure_values(cases, np.array(scores))

    def tables(self, evaluation: Evaluation) -> list[Section]:
        return value_tables(evaluation)

    def figures(self, cases: Sequence[Case], scores: Sequence[float]) -> list[Section]:
        return value_figures(cases, np.array(scores), lambda row: self.input_of(cases[row]).array)

    def values_by_label(self, scores: Sequence[float]) -> dict[str, Array]:
        return {VALUE: np.array(scores)}

    def to_python(self, image: Any, preprocessed: Input, output: float) -> float:
        return output

    def write(self, discovered: Discovered, folder: Path, sources: Sequence[str]) -> PredictResult:
        columns = Columns(
            [VALUE],
            numbers=lambda value: [value],
            cells=np.ndarray.tolist,
            assess=lambda preprocessed, _: (None, self.novelty_of(preprocessed)),
        )
        rows, kept = write_prediction_table(self, columns, discovered, folder, sources)
        values = {image: value for image, [value] in rows.items()}
        return PredictResult(folder, masks={}, volumes_ml={}, kept=kept, values=values)

    @classmethod
    def ensemble_traits(cls, info: ModelInfo) -> dict[str, object]:
        return {"column": column_key(info.label_column or VALUE)}

    @staticmethod
    def usage(info: ModelInfo, model: str) -> str:
        return f"medloom predict {model} SCAN --out values"

    @staticmethod
    def describe_output(model: HeadedModel) -> str:
        return "None: the output is the value, in the unit of the training data."
