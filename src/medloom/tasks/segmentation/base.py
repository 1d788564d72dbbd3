"""The base of all segmentation tasks, which scores masks, reports on them and writes them."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from medloom.core.console import warn
from medloom.core.errors import UserError
from medloom.data.cases import Case, Discovered
from medloom.data.checks import CheckedCase, labels_of
from medloom.data.labels import Labels, label_key, to_label_values
from medloom.data.preprocessing.base import ScanInput
from medloom.data.preprocessing.resample import Resample
from medloom.engine.method import Scores
from medloom.inference.model import LoadedModel
from medloom.inference.predictor import Model, Output
from medloom.io.files import UnusableFile
from medloom.io.volume import Array
from medloom.report.page import Section
from medloom.tasks.base import PredictionTask
from medloom.tasks.results import Evaluation, Measure, PredictResult
from medloom.tasks.segmentation.metrics import (
    CaseScores,
    MatchedMasks,
    mean_of_defined,
    metric_by_label,
)
from medloom.tasks.segmentation.outputs import MaskFiles, SavedMask
from medloom.tasks.segmentation.overlay import overlay
from medloom.tasks.segmentation.report import (
    mask_figures,
    mask_tables,
    measure_masks,
    summarise_masks,
)
from medloom.tasks.segmentation.writing import write_masks
from medloom.tasks.targets import Target

BLEND = "Blend overlapping windows with Gaussian weights, and resample to the scan's grid."


class MaskTarget(Target):
    noun, uses_masks = "a mask", True
    missing = (
        "no scan has a mask. Give the folder that holds both `images/` and `labels/`, "
        "a table with a `mask` column, or a Decathlon or nnU-Net folder."
    )

    def is_in(self, case: Case) -> bool:
        return case.mask is not None

    def labels(self, train: Sequence[CheckedCase], all_cases: Sequence[Case]) -> Labels:
        labels = labels_of(train)
        present = {label_key(c.labels[value]) for c in train for value in c.stats.mask_values}
        if not present:
            raise UserError(
                "every training mask is empty, so there is nothing to learn. Check the masks."
            )
        if absent := [name for name in labels.values() if label_key(name) not in present]:
            warn(f"no training mask holds {', '.join(absent)}, so the model cannot learn that.")
        return labels


class MaskTask(PredictionTask[Model, ScanInput, Output, CaseScores]):
    """An output is lazy: the network runs while one of the three methods below consumes it."""

    name, embedding_cost = "masks", 0.05
    labels: Labels
    """The values and names of a predicted label map."""

    @abstractmethod
    def label_map(self, scan: ScanInput, output: Output) -> Array:
        """Returns class indices, which count `labels` from 1, on the scan's original grid."""

    @abstractmethod
    def match(self, scan: ScanInput, output: Output) -> MatchedMasks: ...

    @abstractmethod
    def save(self, scan: ScanInput, output: Output, files: MaskFiles) -> SavedMask: ...

    def _preprocess(self, case: Case, loaded: object) -> dict[Model, Any]:
        inputs = super()._preprocess(case, loaded)
        if len({scan.original_grid.affine.tobytes() for scan in inputs.values()}) > 1:
            raise UnusableFile(
                case.place,
                "has thick slices, which the models of this ensemble stack along different axes. "
                "Predict it with one model, or train all with the same preparation.slice_axis.",
            )
        return inputs

    @staticmethod
    def overview(model: LoadedModel, array: Array) -> Array:
        """The whole scan is resized to one patch, so that it costs less than any one window."""
        sides = zip(array.shape[1:], model.settings.crop, strict=True)
        centres = (((np.arange(new) + 0.5) * old / new).astype(int) for old, new in sides)
        return array[:, *np.ix_(*centres)]

    def score(self, preprocessed: ScanInput, output: Output) -> CaseScores:
        return CaseScores.of(self.match(preprocessed, output), self.options.tolerance_mm)

    def values_by_label(self, scores: Sequence[CaseScores]) -> dict[str, Array]:
        return metric_by_label(scores, "dice")

    def monitor(
        self, cases: Sequence[Case], scores: Sequence[CaseScores]
    ) -> tuple[Scores, list[Scores]]:
        dices = {f"dice/{label}": values for label, values in self.values_by_label(scores).items()}
        means = {name: mean_of_defined(values) for name, values in dices.items()}
        means = {"dice": mean_of_defined(means.values())} | means
        rows = [
            {"dice": case.dice} | {name: float(values[row]) for name, values in dices.items()}
            for row, case in enumerate(scores)
        ]
        return {name: mean for name, mean in means.items() if not math.isnan(mean)}, rows

    def summarise(
        self, split: str, cases: Sequence[Case], scores: Sequence[CaseScores]
    ) -> Evaluation:
        return summarise_masks(split, cases, scores)

    def tables(self, evaluation: Evaluation) -> list[Section]:
        return mask_tables(evaluation, self.options.tolerance_mm)

    def measure(self, cases: Sequence[Case], scores: Sequence[CaseScores]) -> Measure:
        return measure_masks(cases, scores)

    def figures(self, cases: Sequence[Case], scores: Sequence[CaseScores]) -> list[Section]:
        return mask_figures(cases, scores, self.match_again, [*self.labels.values()])

    def match_again(self, case: Case, scores: CaseScores) -> MatchedMasks:
        """Returns the masks of a case that has been scored, for a figure."""
        return self.match(*self.one(case))

    def training_example(self, case: Case) -> list[Section]:
        title = f"A training case, which shows only the fit: {case.name}"
        figure = overlay(title, self.match(*self.one(case)), [*self.labels.values()])
        return [Section("Cases", figures=[figure])]

    def to_python(self, image: Any, preprocessed: ScanInput, output: Output) -> Any:
        preprocessor = self.model.preprocessor
        assert isinstance(preprocessor, Resample)
        label_map = to_label_values(self.label_map(preprocessed, output), self.labels)
        return preprocessor.label_map_like(image, label_map, preprocessed.original)

    def write(self, discovered: Discovered, folder: Path, sources: Sequence[str]) -> PredictResult:
        return write_masks(self, self.labels, self.save, discovered, folder, sources)
