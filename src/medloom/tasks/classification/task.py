"""Classification with a trained linear head."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import torch

from medloom.core.errors import UserError
from medloom.core.settings import resolved
from medloom.data.cases import Case
from medloom.data.checks import CheckedCase
from medloom.data.labels import Classes, label_key
from medloom.inference.model import Ensemble, LoadedModel
from medloom.io.model_folder import ModelInfo
from medloom.io.volume import Array
from medloom.tasks.base import Options, PrimaryMetric
from medloom.tasks.bootstrap import Statistic
from medloom.tasks.classification.base import LabelTask, Prediction
from medloom.tasks.classification.metrics import CLASS_METRICS, Predictions, scorable
from medloom.tasks.classification.report import scored_classes
from medloom.tasks.embedding.probes import linear_probe


class MeanAuroc(PrimaryMetric):
    name, title, validation_cases = "auroc", "AUROC", 64
    linear_probe = staticmethod(linear_probe)

    def __init__(self, cases: Sequence[Case], classes: Classes) -> None:
        super().__init__(cases, classes)
        self.truth = classes.truth(cases)
        if not scorable(self.truth).any():
            raise UserError(
                "the held-out cases are all of one class, so no AUROC is defined. "
                "Give a table whose `split` column holds out some of each."
            )

    def statistic(self, values: Mapping[str, Array]) -> Statistic:
        # A label that none of the chosen patients has is not learnt, and scores at chance level.
        unlearnt = np.zeros(len(self.cases))
        columns = [values.get(label_key(name), unlearnt) for name in self.classes.names]
        predictions = Predictions(self.classes, np.stack(columns, axis=1), self.truth)
        return lambda weights: predictions.scores(weights)[:, 0, CLASS_METRICS.index("auroc")]

    def caveat(self) -> tuple[bool, str | None]:
        truth = Predictions(self.classes, self.truth, self.truth)
        return truth.has_too_few_patients(self.patients), truth.caveat(self.patients)


class Classification(LabelTask[LoadedModel]):
    name, model_kind = "labels", "a classifier"
    flags, primary_metric = ("tta",), MeanAuroc

    def __init__(self, models: Ensemble[LoadedModel], options: Options) -> None:
        super().__init__(models, options)
        names, multi_label = self.model.info.labels.values(), self.model.settings.multi_label
        self.classes = self.scored_classes = Classes(tuple(names), resolved(multi_label))

    @classmethod
    def for_scoring(
        cls, models: Ensemble[LoadedModel], options: Options, cases: Sequence[CheckedCase]
    ) -> Self:
        task = cls(models, options)
        task.scored_classes = scored_classes(task.classes, [checked.case for checked in cases])
        return task

    @torch.no_grad()
    def probabilities(self, model: LoadedModel, embedding: Array) -> Array:
        head = model.network.get_submodule("head")
        logits = head(torch.from_numpy(embedding)[None].to(model.weight))[0].cpu().double()
        return (logits.sigmoid() if self.classes.multi_label else logits.softmax(0)).numpy()

    def values_by_label(self, scores: Sequence[Prediction]) -> dict[str, Array]:
        columns = np.array([score.probabilities for score in scores]).T
        return dict(zip(self.classes.names, columns, strict=True))

    @classmethod
    def ensemble_traits(cls, info: ModelInfo) -> dict[str, object]:
        return {"labels": info.labels, "multi_label": info.settings["multi_label"]}

    @staticmethod
    def usage(info: ModelInfo, model: str) -> str:
        return f"medloom predict {model} SCAN --out labels"

    @staticmethod
    def describe_output(model: LoadedModel) -> str:
        activation = "A sigmoid" if resolved(model.settings.multi_label) else "A softmax"
        return f"{activation} gives the probabilities, in the order of `labels`."
