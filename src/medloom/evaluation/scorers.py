"""What `evaluate` can score: a model, or the masks or the `predictions.csv` of any tool."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from medloom.core.console import map_distributed, note
from medloom.core.errors import UserError
from medloom.data.cases import Case
from medloom.data.checks import labels_of
from medloom.data.preprocessing.resize import resize_image
from medloom.data.reading import load_case, load_image
from medloom.data.settings import ImageSettings
from medloom.inference.model import Ensemble
from medloom.io.files import UnusableFile, absolute, pretty_path
from medloom.io.model_folder import ModelFolder
from medloom.io.predictions import Manifest, PredictionsFile
from medloom.io.volume import Array
from medloom.report.figures import TILE_SIZE
from medloom.tasks.base import Options, PredictionTask
from medloom.tasks.classification.figures import label_sections
from medloom.tasks.classification.matching import match_rows
from medloom.tasks.classification.outputs import read_labels
from medloom.tasks.classification.report import (
    label_tables,
    measure_labels,
    scored_classes,
    summarise_labels,
    with_ground_truth,
)
from medloom.tasks.classification.target import ClassTarget
from medloom.tasks.regression.report import (
    measure_values,
    summarise_values,
    value_figures,
    value_tables,
)
from medloom.tasks.regression.target import ValueTarget
from medloom.tasks.results import Scored
from medloom.tasks.segmentation.base import MaskTarget
from medloom.tasks.segmentation.predicted_files import PredictedFiles
from medloom.tasks.segmentation.report import (
    mask_figures,
    mask_tables,
    measure_masks,
    summarise_masks,
)
from medloom.tasks.selection import Selection, Source
from medloom.tasks.targets import Target


class Scorer(ABC):
    target: Target
    models: Source

    @abstractmethod
    def prepare(self, selection: Selection) -> Callable[[], Scored]:
        """Refuses what cannot be scored, and returns the function that does the long work."""


class ModelScorer(Scorer):
    models: Ensemble[Any]

    def __init__(
        self,
        task: type[PredictionTask[Any, Any, Any, Any]],
        models: Ensemble[Any],
        options: Options,
    ) -> None:
        self.task, self.models, self.options, self.target = task, models, options, task.target

    def prepare(self, selection: Selection) -> Callable[[], Scored]:
        task = self.task.for_scoring(self.models, self.options, selection.checked)
        cases = selection.cases

        def score() -> Scored:
            scores = task.score_cases(cases, "Scoring")
            evaluation = task.summarise(selection.split, cases, scores)
            return Scored(
                evaluation,
                task.tables(evaluation),
                lambda: task.figures(cases, scores),
                task.measure(cases, scores),
            )

        return score


class MaskFileScorer(Scorer):
    target = MaskTarget()

    def __init__(self, folder: Path, tolerance_mm: float) -> None:
        self.folder, self.tolerance_mm = folder, tolerance_mm
        self.models = _models_behind(folder, "masks")

    def prepare(self, selection: Selection) -> Callable[[], Scored]:
        files = PredictedFiles(self.folder, selection.checked, selection.all_cases)
        cases = selection.cases
        labels = [*(files.labels or labels_of(selection.checked)).values()]

        def score() -> Scored:
            scores = map_distributed(
                "Scoring", lambda case: files.scores(case, self.tolerance_mm), cases
            )
            evaluation = summarise_masks(selection.split, cases, scores)
            return Scored(
                evaluation,
                mask_tables(evaluation, self.tolerance_mm),
                lambda: mask_figures(cases, scores, lambda case, _: files.match(case), labels),
                measure_masks(cases, scores),
            )

        return score


class LabelFileScorer(Scorer):
    target = ClassTarget()

    def __init__(self, file: PredictionsFile) -> None:
        self.file, self.models = file, _models_behind(file.folder, "labels")

    def prepare(self, selection: Selection) -> Callable[[], Scored]:
        cases = selection.cases
        classes, probabilities, chosen = read_labels(self.file, cases, selection.all_cases)
        predictions = with_ground_truth(
            scored_classes(classes, cases), cases, probabilities, chosen
        )

        def score() -> Scored:
            evaluation = summarise_labels(selection.split, cases, predictions)
            names = [case.name for case in cases]
            return Scored(
                evaluation,
                label_tables(evaluation),
                lambda: label_sections(predictions, names, lambda row: _pixels_of(cases[row])),
                measure_labels(cases, predictions),
            )

        return score


class ValueFileScorer(Scorer):
    target = ValueTarget()

    def __init__(self, file: PredictionsFile) -> None:
        self.file, self.models = file, _models_behind(file.folder, "labels")

    def prepare(self, selection: Selection) -> Callable[[], Scored]:
        cases, (images, values) = selection.cases, self.file.read_values()
        predicted = values[match_rows(self.file.path, images, cases, selection.all_cases)]

        def score() -> Scored:
            evaluation = summarise_values(selection.split, cases, predicted)
            return Scored(
                evaluation,
                value_tables(evaluation),
                lambda: value_figures(cases, predicted, lambda row: _pixels_of(cases[row])),
                measure_values(cases, predicted),
            )

        return score


def _models_behind(folder: Path, kind: str) -> list[ModelFolder]:
    """Returns the models that `predict` used for a folder, if they are still there, unchanged."""
    entries, models = Manifest(folder, kind, is_valid=True).entries.values(), []
    recorded = dict.fromkeys((*model,) for entry in entries for model in entry.models)
    for path, digest in recorded:
        with suppress(UserError, OSError):
            if (model := ModelFolder.open(absolute(path))).file_digest() == digest:
                models.append(model)
    if len(models) < len(recorded):
        note(
            f"A model that wrote {pretty_path(folder)} has moved or changed, so its training data "
            "cannot be checked for leaks."
        )
    return models


def _pixels_of(case: Case) -> Array:
    """Reads a case for the report, where no model is there to preprocess it."""
    if case.dimensions == 3:
        return load_case(case).image.voxels
    return resize_image(load_image(case.images[0]), TILE_SIZE, ImageSettings(channels=3, white=255))


def file_scorer(folder: Path, tolerance_mm: float) -> Scorer:
    if not folder.is_dir():
        raise UnusableFile(
            folder, "is not a folder. Give the one that holds the masks or predictions.csv."
        )
    if not (file := PredictionsFile(folder)).path.is_file():
        return MaskFileScorer(folder, tolerance_mm)
    return ValueFileScorer(file) if file.holds_values else LabelFileScorer(file)
