"""Evaluates a text encoder by retrieval between terms and their definitions, synonyms and masks."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F

from medloom.core.console import note, warn_about_scores
from medloom.core.errors import UserError, counted, did_you_mean
from medloom.core.settings import Shape, resolved
from medloom.data.augmentation.patches import PatchLocation, crop_image, crop_mask
from medloom.data.masks import values_of
from medloom.data.preprocessing.volumes import CachedVolume, cache_volumes
from medloom.data.settings import DataSettings
from medloom.data.splits import split_name
from medloom.data.terms import Statement, split_statements, take_terms, terms_of
from medloom.inference.model import Ensemble
from medloom.io.model_folder import ModelInfo
from medloom.io.volume import Array
from medloom.report.page import Section
from medloom.tasks.base import Options, Task
from medloom.tasks.intervals import group_indices, intervals_of, means_of
from medloom.tasks.leaks import warn_if_unfinished
from medloom.tasks.prompted_segmentation.model import AtlasNetwork, TermMaskTarget, TermModel
from medloom.tasks.results import Evaluation, Scored
from medloom.tasks.retrieval import ABOUT_RETRIEVAL, Ranking, match_ranks, recall_table, recalls
from medloom.tasks.selection import NothingUnseen, select_scored_cases


class TermTarget(TermMaskTarget):
    """Terms with their definitions. Scans with masks are optional."""

    def split_sources(self, data: DataSettings) -> tuple[Sequence[Statement], DataSettings]:
        statements, scan_data = take_terms(data)
        if not statements:
            raise UserError(
                "no source holds terms. Name one with a separate --data: a JSON file such as "
                '{"liver": {"cleaned_definition": "A gland that makes bile.", '
                '"synonyms": ["hepar"]}}.'
            )
        return statements, scan_data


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
        section = Section("Retrieval", ABOUT_RETRIEVAL.format("terms"), evaluation.retrieval_table)
        return Scored(evaluation, [section])

    @staticmethod
    def usage(info: ModelInfo, model: str) -> str:
        return f"medloom train sat-small --init {model} --data LABELLED --out RUN"

    @classmethod
    def describe_output(cls, model: TermModel) -> str:
        raise cls.needs_fine_tuning(model)


def _score_terms(model: TermModel, data: DataSettings, split: str | None) -> Evaluation:
    statements, scan_data = TermRetrieval.target.split_sources(data)
    name, chosen = _choose_terms(model, statements, split)
    terms = [*dict.fromkeys(entry.term for entry in chosen)]
    note(f"Scoring {counted(len(terms), 'term')}: {'those held out' if name == 'val' else name}.")
    if name != "val":
        warn_about_scores(
            "the model may have been trained on these terms, which inflates the metrics."
        )
    elif not model.info.steps:
        warn_about_scores("which terms an imported model was trained on is not known.")
    if model.folder:
        warn_if_unfinished(model.folder)
    with model.autocast():
        rankings = rank_texts(model, chosen) | _mask_rankings(model, scan_data, split)
    if not rankings:
        raise UserError(
            f"no term in {name} has a definition or a synonym, so nothing can be scored. "
            "A tenth is held out: give more terms, or --split all."
        )
    estimates = recalls(rankings)
    return Evaluation(
        task="retrieval",
        split=name,
        cases=len(terms),
        metrics=means_of(estimates),
        intervals=intervals_of(estimates),
        labels={},
        per_case=[
            {"term": term, "search": key, "place_of_answer": rank}
            for key, ranking in rankings.items()
            for term, rank in zip(ranking.groups, ranking.ranks.tolist(), strict=True)
        ],
        table=[],
        retrieval_table=recall_table(rankings),
    )


def _choose_terms(
    model: TermModel, statements: Sequence[Statement], split: str | None
) -> tuple[str, Sequence[Statement]]:
    synonyms = (text for texts in model.settings.terms.synonyms.values() for text in texts)
    train, val = split_statements(statements, [*model.info.labels.values(), *synonyms])
    parts = {"train": train, "val": val, "all": statements}
    if (name := "val" if split is None else split_name(split) or split.lower()) not in parts:
        raise UserError(f"terms have no split {split}. {did_you_mean(name, parts)}")
    return name, parts[name]


def _mask_rankings(model: TermModel, data: DataSettings, split: str | None) -> dict[str, Ranking]:
    if not data.sources:
        return {}
    if not model.settings.atlas_stage:
        note("The model learnt from no masks, so the scans are left out.")
        return {}
    try:
        cases = select_scored_cases(data, split, TermMaskTarget(), Ensemble([model])).checked
    except NothingUnseen:
        note("The model was trained on all these scans, so they are left out. Use --split all.")
        return {}
    for checked in cases:
        if model.preprocessor.with_modality(checked.case).modalities != checked.stats.modalities:
            raise UserError(f"{checked.case.name} names no modality. Use --set data.modality=NAME.")
    settings = model.settings
    scans = cache_volumes(cases, settings.preparation)
    return rank_masks(model, scans, resolved(settings.crop), settings.terms.rename)


def _rank_both_ways(
    kind: str, terms: Sequence[str], vectors: Array, other_terms: Sequence[str], others: Array
) -> dict[str, Ranking]:
    """`vectors` embed the `terms`, and `others` the definitions, synonyms or masks."""
    ids, other_ids = np.split(np.array(group_indices([*terms, *other_terms])), [len(terms)])
    forward = match_ranks(vectors, ids, others, other_ids)
    backward = match_ranks(others, other_ids, vectors, ids)
    name = "recall" if kind == "definition" else f"term_to_{kind}_recall"
    reverse_name, reverse_title = f"{kind}_to_term_recall", f"{kind.capitalize()} to term"
    return {
        name: Ranking(f"Term to {kind}", forward, terms, len(others)),
        reverse_name: Ranking(reverse_title, backward, other_terms, len(terms)),
    }


def rank_texts(model: TermModel, statements: Sequence[Statement]) -> dict[str, Ranking]:
    rankings: dict[str, Ranking] = {}
    for kind in ("definition", "synonym"):
        if chosen := [entry for entry in statements if entry.kind == kind]:
            chosen_terms = [entry.term for entry in chosen]
            terms = [*dict.fromkeys(chosen_terms)]
            others = model.unit_vectors([entry.text for entry in chosen])
            rankings |= _rank_both_ways(
                kind, terms, model.unit_vectors(terms), chosen_terms, others
            )
    return rankings


@torch.no_grad()
def rank_masks(
    model: TermModel, scans: Iterable[CachedVolume], patch_size: Shape, rename: Mapping[str, str]
) -> dict[str, Ranking]:
    """Ranks terms against the structures of each scan, each in a patch around one of its voxels."""
    network = model.network
    assert isinstance(network, AtlasNetwork)
    like, prompts, regions = next(network.parameters()), [], []
    for scan in scans:
        centres, stats = scan.centres(), scan.checked.stats
        for term, labels in terms_of(scan.checked.case.source, rename).items():
            if values := [value for value in values_of(labels, stats.overlaps) if value in centres]:
                location = PatchLocation.around(centres[values[0]][0], scan.shape, patch_size)
                image = crop_image(scan.image()[:1], location)
                mask = torch.isin(crop_mask(scan.mask(), location), torch.tensor(values))
                regions.append(network(image[None].to(like), mask[None, None].to(like.device))[0])
                prompts.append((term, stats.modalities[0]))
    if not prompts:
        return {}
    distinct = [*dict.fromkeys(prompts)]
    pooled = model.pooled([term for term, _ in distinct])
    queries = [model.queries(pooled[row], modality) for row, (_, modality) in enumerate(distinct)]
    vectors = F.normalize(torch.stack(queries).to(like)).cpu().numpy()
    others = F.normalize(torch.cat(regions).to(like)).cpu().numpy()
    terms, mask_terms = [term for term, _ in distinct], [term for term, _ in prompts]
    return _rank_both_ways("mask", terms, vectors, mask_terms, others)
