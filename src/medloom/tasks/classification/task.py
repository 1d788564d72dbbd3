"""Classification with a trained linear head."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from medloom.core.errors import UserError
from medloom.core.settings import resolved
from medloom.data.cases import Case
from medloom.data.checks import CheckedCase
from medloom.data.labels import Classes, label_key
from medloom.inference.model import Ensemble, HeadedModel, LoadedModel
from medloom.io.model_folder import ModelInfo
from medloom.io.volume import Array
from medloom.tasks.base import Options, PrimaryMetric
from medloom.tasks.classification.base import LabelTask, Prediction
from medloom.tasks.classification.calibration import Calibration
from medloom.tasks.classification.metrics import Predictions, scorable
from medloom.tasks.classification.report import scored_classes
from medloom.tasks.embedding.probes import linear_probe
from medloom.tasks.intervals import Estimate, Patients


class MeanAuroc(PrimaryMetric):
    name, title, validation_cases, has_probe = "auroc", "AUROC", 64, True

    def __init__(self, cases: Sequence[Case], classes: Classes) -> None:
        super().__init__(cases, classes)
        self.truth = classes.truth(cases)
        if not scorable(self.truth).any():
            raise UserError(
                "the held-out cases are all of one class, so no AUROC is defined. "
                "Give a table whose `split` column holds out some of each."
            )

    def estimate(self, values: Mapping[str, Array]) -> Estimate | None:
        # A label that none of the chosen patients has is not learnt, and scores at chance level.
        unlearnt = np.zeros(len(self.cases))
        columns = [values.get(label_key(name), unlearnt) for name in self.classes.names]
        predictions = Predictions.of(self.classes, np.stack(columns, axis=1), self.truth)
        return predictions.auroc(Patients(self.patients)).macro()

    def probe(self, features: Array, cases: Sequence[Case], scored: Array) -> dict[str, Array]:
        classes, patients = self.classes, [case.patient_key for case in cases]
        probabilities = linear_probe(features, classes.truth(cases), patients, scored, classes)
        return dict(zip(classes.names, probabilities.T, strict=True))

    def caveat(self) -> str | None:
        return Predictions.of(self.classes, self.truth, self.truth).caveat(self.patients)


class ClassifierModel(HeadedModel):
    """Its calibration is merged into the head, so that its logits and its exports have it too."""

    @torch.no_grad()
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.folder and self.info.calibration:
            slopes, intercepts = self._calibration()
            weight, bias = map(self.network.get_parameter, ("head.weight", "head.bias"))
            weight.mul_(slopes[:, None].to(weight))
            bias.copy_(bias.cpu() * slopes + intercepts)

    def weights_to_save(self) -> dict[str, Tensor]:
        """Takes the calibration out of the head, since loading merges it in again."""
        weights, (slopes, intercepts) = super().weights_to_save(), self._calibration()
        if len(weights.get("head.bias", ())) != len(slopes):  # the user has replaced the head
            return weights
        weight, bias = weights["head.weight"], weights["head.bias"]
        return weights | {
            "head.weight": (weight / slopes[:, None]).to(weight),
            "head.bias": ((bias - intercepts) / slopes).to(bias),
        }

    def _calibration(self) -> tuple[Tensor, Tensor]:
        fitted = Calibration.of([*map(self.info.calibration.get, self.info.labels.values())])
        return torch.from_numpy(fitted.slopes), torch.from_numpy(fitted.intercepts)


class Classification(LabelTask[LoadedModel]):
    name, model_kind = "labels", "a classifier"
    flags, primary_metric, model_class = ("tta",), MeanAuroc, ClassifierModel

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
