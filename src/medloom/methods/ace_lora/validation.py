"""A run's held-out cases: their labels from prompts, and the retrieval of their reports."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from medloom.core import ranks
from medloom.data.preprocessing.images import CachedImage
from medloom.data.text import Tokenizer
from medloom.engine.method import Validation
from medloom.io.volume import Array
from medloom.methods.ace_lora.network import AceLora
from medloom.methods.ace_lora.settings import AceModel
from medloom.methods.encoders import features_of
from medloom.methods.training import TrainingData
from medloom.report.page import Section
from medloom.tasks import label_report
from medloom.tasks.features import ImageEmbedder
from medloom.tasks.image_text import TextEmbedder
from medloom.tasks.label_metrics import Predictions, scorable
from medloom.tasks.match_report import match_section
from medloom.tasks.prompts import Prompt
from medloom.tasks.retrieval import ABOUT, PLACES, Retrieval
from medloom.tasks.zero_shot import ZeroShot

LOGGED = ("auroc", "recall_at_1", "recall_at_10")


@dataclass(frozen=True)
class ReportValidation:
    data: TrainingData[CachedImage]
    texts: Sequence[str]
    """Each validation case's report."""
    tokenizer: Tokenizer
    settings: AceModel

    def validate(self, network: nn.Module, cases: Sequence[int]) -> Validation:
        if not cases:
            return Validation({}, {})
        embed = self._text_embedder(network)
        chosen = [self.data.val[case] for case in cases]
        images = features_of(ImageEmbedder(network, self.settings.images), chosen)
        retrieval = Retrieval.of(
            images,
            [self.texts[case] for case in cases],
            lambda own: np.array(ranks.distribute(embed, own)),
        )
        rows, scores = retrieval.rows(), retrieval.overall()
        if self._has_labels(cases):
            probabilities = self._zero_shot(network).probabilities(images)
            for row, own in zip(rows, probabilities.tolist(), strict=True):
                row.update(zip(self._columns, own, strict=True))
            truth = self.data.val_truth[cases]
            scores |= Predictions(self.data.classes, probabilities, truth).overall()
        logged = {name: scores[name] for name in LOGGED if name in scores}
        return Validation(logged, dict(zip(cases, rows, strict=True)))

    def score_table(self, validation: Validation) -> list[dict[str, str]]:
        if "auroc" not in validation.scores:
            return self._retrieval_table(validation) if validation.scores else []
        predictions = self._predictions(validation)
        estimates = predictions.estimates(self.data.patients(validation))
        return label_report.score_table(predictions, estimates)

    def sections(self, network: nn.Module, validation: Validation) -> list[Section]:
        if "auroc" not in validation.scores:
            return []
        cases = [self.data.val[case] for case in validation.by_case]
        names, predictions = [own.checked.case.name for own in cases], self._predictions(validation)

        def pixels(row: int) -> Array:
            return cases[row].preprocessed()

        embedder = ImageEmbedder(network, self.settings.images)
        return [
            Section("Retrieval", ABOUT, table=self._retrieval_table(validation)),
            *label_report.label_sections(predictions, names, pixels),
            match_section(embedder, self._zero_shot(network), predictions, names, pixels),
        ]

    @property
    def _columns(self) -> list[str]:
        return [f"probability/{name}" for name in self.data.classes.names]

    def _has_labels(self, cases: Sequence[int]) -> bool:
        in_words = all(Prompt(name).is_in_words for name in self.data.classes.names)
        return (
            in_words and bool(self.data.labels) and bool(scorable(self.data.val_truth[cases]).any())
        )

    def _text_embedder(self, network: nn.Module) -> TextEmbedder:
        assert isinstance(network, AceLora)
        return TextEmbedder(network, self.tokenizer, self.settings.text)

    def _zero_shot(self, network: nn.Module) -> ZeroShot:
        prompts = [Prompt(name) for name in self.data.classes.names]
        return ZeroShot.of(self._text_embedder(network), prompts, self.data.classes.multi_label)

    def _predictions(self, validation: Validation) -> Predictions:
        truth = self.data.val_truth[list(validation.by_case)]
        return Predictions(self.data.classes, _table(validation, self._columns), truth)

    def _retrieval_table(self, validation: Validation) -> list[dict[str, str]]:
        retrieval = Retrieval(_table(validation, PLACES))
        return retrieval.table(retrieval.estimates(self.data.patients(validation)))


def _table(validation: Validation, columns: Sequence[str]) -> Array:
    return np.array([[row[column] for column in columns] for row in validation.by_case.values()])
