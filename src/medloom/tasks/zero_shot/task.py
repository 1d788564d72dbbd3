"""Zero-shot classification from prompts, and retrieval between images and their reports."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from operator import or_
from typing import Any, Self

import numpy as np
import torch

from medloom.core import ranks
from medloom.core.console import note, warn_about_scores
from medloom.core.errors import UserError, counted
from medloom.data.cases import Case
from medloom.data.checks import CheckedCase
from medloom.data.labels import Classes, label_key
from medloom.data.training_data import TrainingData
from medloom.engine.method import Scores
from medloom.inference.model import Ensemble
from medloom.io.calibration import LabelCalibration
from medloom.io.model_folder import ModelInfo
from medloom.io.volume import Array
from medloom.report.figures import heatmap_figure
from medloom.report.page import Section
from medloom.tasks.base import Options
from medloom.tasks.classification.base import LabelTask, Prediction
from medloom.tasks.classification.metrics import scorable
from medloom.tasks.intervals import intervals_of, means_of
from medloom.tasks.prompts import Prompt, require_scorable
from medloom.tasks.results import Evaluation, Measure, Measured
from medloom.tasks.retrieval import ABOUT_RETRIEVAL, Ranking, recall_table, recalls, report_ranks
from medloom.tasks.zero_shot.model import ImageTextModel, report_text
from medloom.tasks.zero_shot.target import ReportTarget

RANK_COLUMNS = ("place_of_report", "place_of_image")
MAX_HEATMAPS = 12
ABOUT_HEATMAPS = (
    "Saliency maps of each label's most confident positive case. Red marks the patches that raise "
    "the similarity, by its gradient. A map shows what the model used, not where a finding is."
)
RETRIEVAL_ALONE = "Retrieval is scored for one model at a time, without --tta."


class ZeroShot(LabelTask[ImageTextModel]):
    name, model_kind, output_name = "reports", "an image-text model", "embeddings"
    target, model_class = ReportTarget(), ImageTextModel
    flags = ("prompt", "multi_label", "tta")

    def __init__(
        self,
        models: Ensemble[ImageTextModel],
        options: Options,
        prompts: Sequence[Prompt],
        multi_label: bool,
    ) -> None:
        """Without any prompts, it scores only retrieval."""
        super().__init__(models, options)
        self.prompts, multi_label = prompts, multi_label or len(prompts) == 1
        self.classes = Classes(tuple(prompt.name for prompt in prompts), multi_label)
        self.scored_classes = self.classes
        self.keeps_embeddings = len(models.members) == 1 and not options.tta
        self._ranks_by_row: dict[int, Array] = {}
        self._weights = {
            model: model.zero_shot_weights(prompts, multi_label)
            for model in models.members
            if prompts
        }

    @classmethod
    def for_prediction(
        cls, models: Ensemble[ImageTextModel], options: Options, cases: Sequence[Case] = ()
    ) -> Self:
        """The default prompts are the labels of the model's training table."""
        model, prompts, multi_label = models.first, options.prompt, options.multi_label
        if not prompts:
            prompts = [*map(Prompt, model.info.labels.values())]
            multi_label = multi_label or model.settings.multi_label
            if not (prompts and all(prompt.is_in_words for prompt in prompts)):
                raise UserError(
                    f"{model} predicts labels from prompts. Say what to look for, as in "
                    '--prompt cardiomegaly --prompt "pleural effusion" --multi-label.'
                )
        _warn_of_truncation(model, prompts)
        task = cls(models, options, prompts, multi_label)
        task._note_uncalibrated()
        return task

    @classmethod
    def for_scoring(
        cls, models: Ensemble[ImageTextModel], options: Options, cases: Sequence[CheckedCase]
    ) -> Self:
        """The prompts are the data's labels. A prompt from the user selects or rewords one."""
        classes = _competing_classes([c.case for c in cases if c.case.class_labels is not None])
        if classes.multi_label and not options.prompt:
            _warn_of_absent(classes, cases)
        prompts, model = _prompts_for(classes, options.prompt), models.first
        _warn_of_truncation(model, prompts)
        task = cls(models, options, prompts, classes.multi_label)
        task._note_uncalibrated()
        reports = task._reports([checked.case for checked in cases])
        if not task.keeps_embeddings:
            if not prompts:
                raise UserError(f"no case has a label. {RETRIEVAL_ALONE}")
            note(RETRIEVAL_ALONE)
        elif reports:
            model.tokenizer.warn_of_truncation([*reports.values()], "reports")
            if lacking := len(cases) - len(reports):
                note(f"Retrieval leaves out {counted(lacking, 'case')} without a report.")
        elif not prompts:
            raise UserError("no case has a label or a report, so nothing can be scored.")
        return task

    @classmethod
    def for_validation(cls, model: ImageTextModel, data: TrainingData[Any]) -> Self:
        prompts = [*map(Prompt, data.labels.values())]
        is_scorable = all(p.is_in_words for p in prompts) and scorable(data.val_truth).any()
        prompts = prompts if is_scorable else []
        return cls(Ensemble([model]), Options(), prompts, data.classes.multi_label)

    def probabilities(self, model: ImageTextModel, embedding: Array) -> Array:
        if not self.prompts:
            return np.zeros(0)
        return self.calibrations[model].on_logits(self._weights[model] @ embedding, self.classes)

    def stored_calibration(self, model: ImageTextModel) -> Sequence[LabelCalibration | None]:
        """A calibration holds for the texts that it was fitted with, and among the same classes."""

        def wording(prompt: Prompt) -> frozenset[str]:
            return frozenset(map(label_key, prompt.texts(model.settings.text.templates)))

        stored = {wording(Prompt(name)): entry for name, entry in model.info.calibration.items()}
        wordings = [*map(wording, self.prompts)]
        if self.classes.multi_label:
            applies = model.settings.multi_label
        else:
            applies = not model.settings.multi_label and stored.keys() == {*wordings}
        return [stored.get(texts) if applies else None for texts in wordings]

    def _note_uncalibrated(self) -> None:
        is_fitted = self.calibrations[self.model].is_fitted
        if names := [*compress(self.classes.names, ~is_fitted)]:
            note(
                f"The model has no calibration for {counted(len(names), 'prompt')}, such as "
                f"{names[0]}, so those probabilities only rank the cases."
            )

    def _labelled(
        self, cases: Sequence[Case], scores: Sequence[Prediction]
    ) -> tuple[list[Case], list[Prediction]]:
        keep = [bool(self.prompts) and case.class_labels is not None for case in cases]
        return [*compress(cases, keep)], [*compress(scores, keep)]

    def _reports(self, cases: Sequence[Case]) -> dict[int, str]:
        """Returns the text of each case that takes part in retrieval, by its row."""
        return {
            row: report_text(case.report, self.model.settings.text)
            for row, case in enumerate(cases)
            if case.report and self.keeps_embeddings
        }

    def _ranks(self, reports: dict[int, str], scores: Sequence[Prediction]) -> Array:
        def embed(texts: Sequence[str]) -> Array:
            title = "Embedding reports" if self.model.folder else ""
            return np.array(ranks.distribute(partial(self.model.embed_reports, title=title), texts))

        images = np.array([scores[row].embedding for row in reports])
        return report_ranks(images, [*reports.values()], embed)

    def monitor(
        self, cases: Sequence[Case], scores: Sequence[Prediction]
    ) -> tuple[Scores, list[Scores]]:
        by_case = self._ranks(self._reports(cases), scores)
        metrics = {f"recall_at_{k}": float(np.mean(by_case[:, 0] <= k)) for k in (1, 10)}
        rows = [dict(zip(RANK_COLUMNS, pair, strict=True)) for pair in by_case.tolist()]
        if not self.prompts:
            return metrics, rows
        label_metrics, probabilities = super().monitor(cases, scores)
        auroc = {name: value for name, value in label_metrics.items() if name == "auroc"}
        return auroc | metrics, [*map(or_, rows, probabilities)]

    def summarise(
        self, split: str, cases: Sequence[Case], scores: Sequence[Prediction]
    ) -> Evaluation:
        """Labels are scored on the cases that have some, and retrieval on those with a report."""
        result = Evaluation("retrieval", split, len(cases), {}, {}, {}, [], [])
        labelled, predictions = self._labelled(cases, scores)
        if labelled:
            result = super().summarise(split, labelled, predictions)
        if not (reports := self._reports(cases)):
            return result
        by_case = self._ranks(reports, scores)
        self._ranks_by_row = dict(zip(reports, by_case, strict=True))
        rankings = self._rankings(cases, [*reports])
        label_rows = dict(zip(map(id, labelled), result.per_case, strict=True))
        rows = [{"case": c.name, "patient": c.patient} | label_rows.get(id(c), {}) for c in cases]
        for row, pair in zip(reports, by_case.tolist(), strict=True):
            rows[row].update(zip(RANK_COLUMNS, pair, strict=True))
        return replace(
            result,
            cases=len(cases),
            metrics=result.metrics | means_of(recalls(rankings)),
            intervals=result.intervals | intervals_of(recalls(rankings)),
            per_case=rows,
            retrieval_table=recall_table(rankings),
        )

    def _rankings(self, cases: Sequence[Case], rows: Sequence[int]) -> dict[str, Ranking]:
        """The cases in `rows` are the queries, and all the scored cases are the candidates."""
        by_row = self._ranks_by_row
        if not (rows := [row for row in rows if row in by_row]):
            return {}
        to_report, to_image = np.array([by_row[row] for row in rows]).T
        patients, reports = [cases[n].patient_key for n in rows], np.isfinite(to_image).sum()
        return {
            "recall": Ranking("Image to report", to_report, patients, reports),
            "text_to_image_recall": Ranking("Report to image", to_image, patients, len(by_row)),
        }

    def measure(self, cases: Sequence[Case], scores: Sequence[Prediction]) -> Measure:
        of_labels = super().measure(cases, scores) if self.prompts else None

        def measure(rows: Sequence[int], labels: Collection[str]) -> Measured:
            overall, by_label = of_labels(rows, labels) if of_labels else ({}, {})
            return Measured(overall | recalls(self._rankings(cases, rows)), by_label)

        return measure

    def tables(self, evaluation: Evaluation) -> list[Section]:
        about = ABOUT_RETRIEVAL.format("patients") + " Identical reports count as one."
        retrieval = Section("Retrieval", about, table=evaluation.retrieval_table)
        return [section for section in (*super().tables(evaluation), retrieval) if section.table]

    def figures(self, cases: Sequence[Case], scores: Sequence[Prediction]) -> list[Section]:
        cases, scores = self._labelled(cases, scores)
        if not cases:
            return []
        heatmaps = [self._heatmaps(cases, scores)] if self.keeps_embeddings else []
        return [*super().figures(cases, scores), *heatmaps]

    def _heatmaps(self, cases: Sequence[Case], scores: Sequence[Prediction]) -> Section:
        model, predictions, figures = self.model, self._with_truth(cases, scores), []
        # In a multi-class problem, the evidence for a class is its difference from the mean.
        weights = self._weights[model]
        weights = weights if self.classes.multi_label else weights - weights.mean(0)
        for column in np.flatnonzero((predictions.truth == 1).any(0))[:MAX_HEATMAPS].tolist():
            probabilities = predictions.probabilities[:, column]
            row = int(np.where(predictions.truth[:, column] == 1, probabilities, -1).argmax())
            pixels = self.input_of(cases[row]).array
            [image] = model.preprocessor.as_batch([pixels], model.weight)
            with model.autocast():
                heat = model.network.match_map(image, torch.from_numpy(weights[column]).to(image))
            caption = f"{cases[row].name}, with the probability {probabilities[row]:.2f}"
            title = self.classes.names[column]
            figures.append(heatmap_figure(title, caption, pixels, heat.float().cpu().numpy()))
        return Section("Where the prompts matched", ABOUT_HEATMAPS, figures=figures, figure_rem=16)

    @staticmethod
    def usage(info: ModelInfo, model: str) -> str:
        return f"medloom predict {model} IMAGE --prompt FINDING --out labels"

    @staticmethod
    def describe_output(model: ImageTextModel) -> str:
        return (
            f"A logit is {model.network.scale.item():.6g} times the product with a text's "
            "embedding, which `medloom embed MODEL --text TEXT` writes. It is not calibrated."
        )


def _warn_of_truncation(model: ImageTextModel, prompts: Sequence[Prompt]) -> None:
    texts = [text for prompt in prompts for text in prompt.texts(model.settings.text.templates)]
    model.tokenizer.warn_of_truncation(texts, "prompts")


def _warn_of_absent(classes: Classes, cases: Sequence[CheckedCase]) -> None:
    listed = {label_key(name): name for entry in cases for name in entry.case.source.classes}
    if absent := [listed[key] for key in sorted(listed.keys() - {*map(label_key, classes.names)})]:
        warn_about_scores(f"no scored case has {', '.join(absent)}, so the scores leave that out.")


def _competing_classes(cases: Sequence[Case]) -> Classes:
    """A multi-class class without any scored case stays in, or the metrics would be inflated."""
    classes = Classes.of(cases)
    if classes.multi_label:
        return classes
    names = {label_key(name): name for case in cases for name in case.source.classes}
    return Classes(tuple(names.values()), len(names) == 1)


def _prompts_for(classes: Classes, requested: Sequence[Prompt]) -> list[Prompt]:
    """Returns a prompt for every class. For multi-label data, `requested` may select a subset."""
    by_key = {label_key(prompt.name): prompt for prompt in requested}
    names = {label_key(name): name for name in classes.names}
    if requested and not names:
        raise UserError("no scored case has a label, so no prompt can be scored. Leave it out.")
    require_scorable(requested, classes.names)
    prompts = [
        replace(by_key.get(key, Prompt(name)), name=name)
        for key, name in names.items()
        if key in by_key or not (by_key and classes.multi_label)
    ]
    if wordless := [p.name for p in prompts if p.fills_templates and not p.is_in_words]:
        raise UserError(
            f"the labels {', '.join(wordless[:20])} mean nothing to a text encoder. "
            f'Say what each means, with --prompt "{wordless[0]}=YOUR WORDS".'
        )
    return prompts
