"""How often a term finds its definition, a synonym its term, and a mask its name."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from medloom.core.settings import Shape
from medloom.data.augmentation.patches import PatchLocation, crop_image, crop_mask
from medloom.data.overlaps import values_of
from medloom.data.preprocessing.volume_cache import CachedVolume
from medloom.data.terms import Statement, terms_of
from medloom.io.volume import Array
from medloom.tasks.bootstrap import Estimate, estimate, numbered, with_interval
from medloom.tasks.prompted_segmentation.model import AtlasNetwork, TermModel
from medloom.tasks.retrieval import DEPTHS, places_of_answers

TITLES = {
    "recall": "Term to definition",
    "definition_to_term_recall": "Definition to term",
    "term_to_synonym_recall": "Term to synonym",
    "synonym_to_term_recall": "Synonym to term",
    "term_to_mask_recall": "Term to mask",
    "mask_to_term_recall": "Mask to term",
}
ABOUT_TERM_RETRIEVAL = (
    "How often a right answer is among the nearest 1, 5 or 10 of all that were scored, with 95% "
    "intervals from a bootstrap over terms."
)


@dataclass(frozen=True)
class Search:
    """One direction: each question's term, and the place of its best right answer, from 1."""

    terms: Sequence[str]
    places: Array
    candidates: int

    def recall(self, depth: int) -> Estimate:
        found = estimate((self.places <= depth).astype(float)[:, None], self.terms)
        assert found is not None
        return found


def _both_ways(
    kind: str, terms: Sequence[str], vectors: Array, owners: Sequence[str], others: Array
) -> dict[str, Search]:
    keys: list[Hashable] = [*terms, *owners]
    asking, answering = np.split(np.array(numbered(keys)), [len(terms)])
    there = "recall" if kind == "definition" else f"term_to_{kind}_recall"
    return {
        there: Search(terms, places_of_answers(vectors, asking, others, answering), len(others)),
        f"{kind}_to_term_recall": Search(
            owners, places_of_answers(others, answering, vectors, asking), len(terms)
        ),
    }


def search_texts(model: TermModel, statements: Sequence[Statement]) -> dict[str, Search]:
    searches: dict[str, Search] = {}
    for kind in ("definition", "synonym"):
        if chosen := [own for own in statements if own.kind == kind]:
            owners = [own.term for own in chosen]
            terms = [*dict.fromkeys(owners)]
            others = model.unit_vectors([own.text for own in chosen])
            searches |= _both_ways(kind, terms, model.unit_vectors(terms), owners, others)
    return searches


@torch.no_grad()
def search_masks(
    model: TermModel, scans: Iterable[CachedVolume], crop: Shape, rename: Mapping[str, str]
) -> dict[str, Search]:
    """Each structure of each scan, in a crop around one of its voxels."""
    network = model.network
    assert isinstance(network, AtlasNetwork)
    like, owners, regions = next(network.parameters()), [], []
    for scan in scans:
        centres, facts = scan.centres(), scan.checked.stats
        for term, labels in terms_of(scan.checked.case.source, rename).items():
            if values := [own for own in values_of(labels, facts.overlaps) if own in centres]:
                placement = PatchLocation.around(centres[values[0]][0], scan.shape, crop)
                image = crop_image(scan.image()[:1], placement)
                mask = torch.isin(crop_mask(scan.mask(), placement), torch.tensor(values))
                regions.append(network(image[None].to(like), mask[None, None].to(like.device))[0])
                owners.append((term, facts.modalities[0]))
    if not owners:
        return {}
    names = [*dict.fromkeys(owners)]
    pooled = model.pooled([term for term, _ in names])
    queries = [
        model.queries(own, modality) for own, (_, modality) in zip(pooled, names, strict=True)
    ]
    vectors, others = (
        F.normalize(own.to(like)).cpu().numpy()
        for own in (torch.stack(queries), torch.cat(regions))
    )
    return _both_ways(
        "mask", [own[0] for own in names], vectors, [own[0] for own in owners], others
    )


def recalls(searches: Mapping[str, Search]) -> dict[str, Estimate]:
    return {f"{name}_at_{n}": own.recall(n) for name, own in searches.items() for n in DEPTHS}


def recall_table(searches: Mapping[str, Search]) -> list[dict[str, str]]:
    return [
        {"Retrieval": TITLES[name], "Among": f"{own.candidates:,}"}
        | {f"Recall at {n}": with_interval(own.recall(n)) for n in DEPTHS}
        for name, own in searches.items()
    ]
