"""A text encoder for anatomical terms, scored by retrieval among terms that it did not train on."""

from collections.abc import Sequence

from medloom.core.console import note, warn
from medloom.core.errors import UserError, counted, did_you_mean
from medloom.core.settings import resolved
from medloom.data.layouts.terms import take_terms
from medloom.data.preprocessing.volume_cache import cache_volumes
from medloom.data.settings import DataSettings
from medloom.data.splits import split_name
from medloom.data.terms import Statement, split_statements
from medloom.inference.model import Ensemble
from medloom.io.model_folder import ModelInfo
from medloom.report.page import Section
from medloom.tasks.base import Options, Task
from medloom.tasks.prompted_segmentation.model import TermMaskTarget, TermModel
from medloom.tasks.results import Evaluation, Scored
from medloom.tasks.targets import NothingUnseen, select_scored_cases
from medloom.tasks.term_retrieval.search import (
    ABOUT_TERM_RETRIEVAL,
    Search,
    recall_table,
    recalls,
    search_masks,
    search_texts,
)


class TermTarget(TermMaskTarget):
    """Terms with their definitions. Scans with masks are optional."""

    def split_sources(self, data: DataSettings) -> tuple[Sequence[Statement], DataSettings]:
        statements, of_scans = take_terms(data)
        if not statements:
            raise UserError(
                "no source holds terms. Name one with a --data of its own: a JSON file such as "
                '{"liver": {"cleaned_definition": "A gland that makes bile.", '
                '"synonyms": ["hepar"]}}.'
            )
        return statements, of_scans


class TermRetrieval(Task):
    name, model_kind = "terms", "a text encoder"
    target, model_class = TermTarget(), TermModel

    @classmethod
    def evaluate(
        cls, models: Ensemble[TermModel], options: Options, data: DataSettings, split: str | None
    ) -> Scored:
        if len(models.members) > 1:
            raise UserError("a text encoder is scored alone. Leave out --ensemble.")
        evaluation = _score_terms(models.first, data, split)
        section = Section("Retrieval", ABOUT_TERM_RETRIEVAL, evaluation.retrieval_table)
        return Scored(evaluation, lambda: [section])

    @staticmethod
    def usage(info: ModelInfo, model: str) -> str:
        return f"medloom train sat-small --init {model} --data LABELLED --out RUN"

    @classmethod
    def describe_output(cls, model: TermModel) -> str:
        raise cls.needs_fine_tuning(model)


def _score_terms(model: TermModel, data: DataSettings, split: str | None) -> Evaluation:
    statements, of_scans = TermRetrieval.target.split_sources(data)
    name, chosen = _choose(model, statements, split)
    terms = [*dict.fromkeys(own.term for own in chosen)]
    note(f"Scoring {counted(len(terms), 'term')}: {'those held out' if name == 'val' else name}.")
    if name != "val":
        warn("the model may have been trained on these terms, which flatters the scores.")
    elif not model.info.steps:
        warn("which terms an imported model was trained on is not known.")
    with model.autocast():
        searches = search_texts(model, chosen) | _of_masks(model, of_scans, split)
    if not searches:
        raise UserError(
            f"no term in {name} has a definition or a synonym, so nothing can be scored. "
            "A tenth is held out: give more terms, or --split all."
        )
    estimates = recalls(searches)
    return Evaluation(
        task="retrieval",
        split=name,
        cases=len(terms),
        metrics={key: own.mean for key, own in estimates.items()},
        intervals={key: own.interval or (0.0, 1.0) for key, own in estimates.items()},
        labels={},
        per_case=[
            {"term": term, "search": key, "place_of_answer": place}
            for key, own in searches.items()
            for term, place in zip(own.terms, own.places.tolist(), strict=True)
        ],
        table=[],
        retrieval_table=recall_table(searches),
    )


def _choose(
    model: TermModel, statements: Sequence[Statement], split: str | None
) -> tuple[str, Sequence[Statement]]:
    synonyms = (text for own in model.settings.terms.synonyms.values() for text in own)
    train, val = split_statements(statements, [*model.info.labels.values(), *synonyms])
    parts = {"train": train, "val": val, "all": statements}
    if (name := "val" if split is None else split_name(split) or split.lower()) not in parts:
        raise UserError(f"terms have no split {split}. {did_you_mean(name, parts)}")
    return name, parts[name]


def _of_masks(model: TermModel, data: DataSettings, split: str | None) -> dict[str, Search]:
    if not data.sources:
        return {}
    if not model.settings.atlas_stage:
        note("The model learnt from no masks, so the scans are left out.")
        return {}
    try:
        _, cases = select_scored_cases(data, split, TermMaskTarget(), model.info)
    except NothingUnseen:
        note(
            "The model was trained on all these scans, so they are left out. --split all has them."
        )
        return {}
    for own in cases:
        if model.preprocessor.with_modality(own.case).modalities != own.stats.modalities:
            raise UserError(f"{own.case.name} names no modality. Use --set data.modality=NAME.")
    scans, crop = cache_volumes(cases, model.settings.preparation), resolved(model.settings.crop)
    return search_masks(model, scans, crop, model.settings.terms.rename)
