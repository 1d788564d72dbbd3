"""Scoring an image-text model: labels from prompts, and the retrieval of reports."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from medloom.commands import label_evaluation
from medloom.commands.case_features import features_by_case
from medloom.commands.ensemble import Ensemble
from medloom.commands.evaluation import Evaluation
from medloom.commands.evaluation_cases import NOTHING_DONE
from medloom.commands.labelling import Labeller
from medloom.commands.open_model import OpenModel
from medloom.commands.prompting import ask
from medloom.core.console import note
from medloom.core.errors import UserError, counted, did_you_mean
from medloom.data.cases import Case, Problem
from medloom.data.checks import stop_at_errors
from medloom.data.classes import Classes
from medloom.data.labels import label_key
from medloom.io.volume import Array
from medloom.report.page import Section
from medloom.tasks.features import ImageEmbedder
from medloom.tasks.image_text import report_text
from medloom.tasks.label_metrics import Predictions
from medloom.tasks.match_report import match_section
from medloom.tasks.prompts import Prompt
from medloom.tasks.retrieval import ABOUT, Retrieval

Scored = tuple[Evaluation, Callable[[], list[Section]]]
"""The result, and what draws its page."""


def score_image_text(
    models: Ensemble, split: str, cases: Sequence[Case], given: Sequence[Prompt]
) -> Scored:
    """Labels are scored on the cases that have some, and retrieval on those with a report."""
    labelled = [row for row, case in enumerate(cases) if case.class_labels is not None]
    classes = _classes_of([cases[row] for row in labelled])
    prompts = _prompts_for(classes, given)
    if not (prompts or any(case.report for case in cases)):
        raise UserError("no case has a finding or a report, so nothing can be scored.")
    if not models.is_plain:
        return _score_together(models, split, [cases[row] for row in labelled], prompts, classes)
    model = models.first
    problems: list[Problem] = []
    images = np.array([own for _, own in features_by_case(model, cases, problems, "Embedding")])
    stop_at_errors([own for own in problems if own.severity == "error"], NOTHING_DONE)

    rows = [{"case": case.name, "patient": case.patient} for case in cases]
    result = Evaluation("retrieval", split, len(cases), {}, {}, {}, rows, [])
    label_sections: Callable[[], list[Section]] = list
    if prompts:
        result, label_sections = _score_labels(
            model, split, [cases[row] for row in labelled], images[labelled], prompts, classes
        )
        for row, scored in zip(labelled, result.per_case, strict=True):
            rows[row] |= scored
        result = replace(result, cases=len(cases), per_case=rows)
    if not any(case.report for case in cases):
        return result, label_sections
    result = _with_retrieval(result, model, cases, images)
    retrieval = Section("Retrieval", ABOUT, table=result.retrieval_table)
    return result, lambda: [*label_sections(), retrieval]


def _classes_of(cases: Sequence[Case]) -> Classes:
    """A rival that no scored case has still competes: leaving it out would flatter."""
    classes = Classes.of(cases)
    if classes.multi_label:
        return classes
    names = {label_key(name): name for case in cases for name in case.source.classes}
    return Classes(tuple(names.values()), len(names) == 1)


def _prompts_for(classes: Classes, given: Sequence[Prompt]) -> list[Prompt]:
    """Of findings, those that are asked for or else all; of rivals, always all."""
    asked = {label_key(prompt.name): prompt for prompt in given}
    names = {label_key(name): name for name in classes.names}
    if given and not names:
        raise UserError("no scored case has a label, so no prompt can be scored. Leave it out.")
    if unknown := [prompt.name for key, prompt in asked.items() if key not in names]:
        raise UserError(
            f"no scored case has the label {unknown[0]}, so that prompt cannot be scored. "
            f"{did_you_mean(unknown[0], classes.names)}\n"
            'For other words than a label\'s name, write --prompt "LABEL=your words".'
        )
    prompts = [
        replace(asked.get(key, Prompt(name)), name=name)
        for key, name in names.items()
        if key in asked or not (asked and classes.multi_label)
    ]
    if mute := [own.name for own in prompts if own.fills_templates and not own.is_in_words]:
        raise UserError(
            f"a model that reads words can make nothing of the labels {', '.join(mute[:20])}. "
            f'Say what each means, with --prompt "{mute[0]}=YOUR WORDS".'
        )
    return prompts


def _score_labels(
    model: OpenModel,
    split: str,
    cases: Sequence[Case],
    images: Array,
    prompts: Sequence[Prompt],
    classes: Classes,
) -> Scored:
    zero_shot = ask(model, prompts, classes.multi_label)
    truth = zero_shot.classes.truth(cases)
    predictions = Predictions(zero_shot.classes, zero_shot.probabilities(images), truth)
    result = label_evaluation.summarise_labels(split, cases, predictions)

    def sections() -> list[Section]:
        with model.hardware.autocast():
            matches = match_section(
                ImageEmbedder(model.network, model.settings.images),
                zero_shot,
                predictions,
                [case.name for case in cases],
                lambda row: model.read_input(cases[row], []),
            )
        return [*label_evaluation.report_sections(result, cases, predictions), matches]

    return result, sections


def _score_together(
    models: Ensemble, split: str, cases: Sequence[Case], prompts: Sequence[Prompt], classes: Classes
) -> Scored:
    alone = "Retrieval is scored for one model at a time, without --tta."
    if not prompts:
        raise UserError(f"no case has a finding. {alone}")
    note(alone)
    labeller = Labeller.of(models, prompts, classes.multi_label)
    probabilities = label_evaluation.probabilities_of(labeller, cases)
    predictions = Predictions(labeller.classes, probabilities, labeller.classes.truth(cases))
    result = label_evaluation.summarise_labels(split, cases, predictions)
    return result, lambda: label_evaluation.report_sections(result, cases, predictions)


def _with_retrieval(
    result: Evaluation, model: OpenModel, cases: Sequence[Case], images: Array
) -> Evaluation:
    embed = model.text_embedder
    texts = {
        row: report_text(case.report, embed.settings)
        for row, case in enumerate(cases)
        if case.report
    }
    if lacking := len(cases) - len(texts):
        note(f"Retrieval leaves out {counted(lacking, 'case')} without a report.")
    embed.tokenizer.warn_of_truncation([*texts.values()], "reports")
    with model.hardware.autocast():
        retrieval = Retrieval.of(
            images[[*texts]], [*texts.values()], lambda own: embed(own, "Reading reports")
        )
    estimates = retrieval.estimates([cases[row].patient_key for row in texts])
    places = dict(zip(texts, retrieval.rows(), strict=True))
    return replace(
        result,
        metrics=result.metrics | {name: own.mean for name, own in estimates.items()},
        intervals=result.intervals
        | {name: own.interval or (0.0, 1.0) for name, own in estimates.items()},
        per_case=[own | places.get(row, {}) for row, own in enumerate(result.per_case)],
        retrieval_table=retrieval.table(estimates),
    )
