"""Scoring a knowledge model: retrieval among the terms that it did not train on."""

from collections.abc import Sequence

from medloom.commands.evaluation import Evaluation
from medloom.commands.evaluation_cases import NothingUnseen, select_cases
from medloom.commands.open_model import OpenModel
from medloom.commands.truth import NO_TERMS
from medloom.core.console import note, warn
from medloom.core.errors import UserError, counted, did_you_mean
from medloom.core.settings import resolved
from medloom.data.layouts.terms import take_terms
from medloom.data.preprocessing.volume_cache import cache_volumes
from medloom.data.settings import DataSettings
from medloom.data.splits import split_name
from medloom.data.terms import Statement, split_statements
from medloom.tasks.term_retrieval import Search, recall_table, recalls, search_masks, search_texts


def score_terms(model: OpenModel, data: DataSettings, split: str | None) -> Evaluation:
    statements, of_scans = take_terms(data)
    if not statements:
        raise UserError(NO_TERMS)
    name, chosen = _choose(model, statements, split)
    terms = [*dict.fromkeys(own.term for own in chosen)]
    note(f"Scoring {counted(len(terms), 'term')}: {'those held out' if name == 'val' else name}.")
    if name != "val":
        warn("the model may have been trained on these terms, which flatters the scores.")
    elif not model.info.steps:
        warn("which terms an imported model was trained on is not known.")
    with model.hardware.autocast():
        searches = search_texts(model.term_reader, chosen) | _of_masks(model, of_scans, split)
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
    model: OpenModel, statements: Sequence[Statement], split: str | None
) -> tuple[str, Sequence[Statement]]:
    synonyms = (text for own in model.settings.terms.synonyms.values() for text in own)
    train, val = split_statements(statements, [*model.info.labels.values(), *synonyms])
    parts = {"train": train, "val": val, "all": statements}
    if (name := "val" if split is None else split_name(split) or split.lower()) not in parts:
        raise UserError(f"terms have no split {split}. {did_you_mean(name, parts)}")
    return name, parts[name]


def _of_masks(model: OpenModel, data: DataSettings, split: str | None) -> dict[str, Search]:
    if not data.sources:
        return {}
    if not model.settings.atlas_stage:
        note("The model learnt from no masks, so the scans are left out.")
        return {}
    try:
        _, cases = select_cases(data, split, "masks", model.info)
    except NothingUnseen:
        note(
            "The model was trained on all these scans, so they are left out. --split all has them."
        )
        return {}
    for own in cases:
        if model.expecting(own.case).modalities != own.stats.modalities:
            raise UserError(f"{own.case.name} names no modality. Use --set data.modality=NAME.")
    scans, crop = cache_volumes(cases, model.settings.preparation), resolved(model.settings.crop)
    return search_masks(model.term_reader, scans, crop, model.settings.terms.rename)
