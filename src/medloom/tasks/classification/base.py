"""The base of all classification tasks, which scores probabilities, reports and writes them."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from medloom.core import ranks
from medloom.data.cases import Case, Discovered
from medloom.data.labels import Classes
from medloom.data.preprocessing.base import Input
from medloom.engine.method import Scores
from medloom.inference.predictor import Model
from medloom.io.predictions import Manifest, ManifestEntry, PredictionsFile, digest_of
from medloom.io.volume import Array
from medloom.report.page import Section
from medloom.tasks.base import PredictionTask, input_state
from medloom.tasks.classification.metrics import Predictions, chosen_classes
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
        """The file also keeps the rows that earlier calls with the same request wrote."""
        file, names = PredictionsFile(folder), self.classes.names
        file.refuse_to_overwrite(names, map(Path, sources))
        manifest, request = Manifest(folder, "labels", is_valid=True), digest_of(self.request())
        cases = {digest_of(case.scan_key): case for case in discovered.cases}
        states = {scan: input_state(case) for scan, case in cases.items()}
        missing = {
            scan: case
            for scan, case in cases.items()
            if manifest.result(scan, request, states[scan]) is None
        }
        ranks.wait_for_all()  # every process has read the manifest before it grows

        def record(preprocessed: Input, output: Prediction) -> ManifestEntry:
            scan, path = digest_of(preprocessed.case.scan_key), str(preprocessed.case.images[0])
            entry = ManifestEntry(scan, path, request, states[scan], output.probabilities.tolist())
            manifest.add(entry)
            return entry

        failed = {*missing}
        for _, entry in self.each(record, [*missing.values()], discovered.problems, "Predicting"):
            manifest.add(entry, writes=False)
            failed.discard(entry.scan)
        earlier = [scan for scan in manifest.entries if scan not in states and file.path.exists()]
        entries = [manifest.entries[scan] for scan in (*earlier, *states) if scan not in failed]
        entries = [entry for entry in entries if entry.request == request]
        probabilities = np.reshape([entry.result for entry in entries], (-1, len(names)))
        chosen = chosen_classes(probabilities, self.classes.multi_label)
        labels = [";".join(compress(names, row)) for row in chosen]
        if len(states) > len(failed) and ranks.is_first():
            file.write([entry.name for entry in entries], labels, names, probabilities)
        result = PredictResult(folder, masks={}, volumes_ml={}, kept=len(states) - len(missing))
        for entry, label in zip(entries, labels, strict=True):
            if entry.scan in states:
                result.labels[entry.name] = label
                result.probabilities[entry.name] = dict(zip(names, entry.result, strict=True))
        return result
