"""Retrieval metrics: recall at k, from the rank of each query's best match among candidates."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from medloom.io.volume import Array
from medloom.tasks.intervals import Estimate, Estimates, Patients, group_indices, with_interval

TOP_K = (1, 5, 10)
ABOUT_RETRIEVAL = (
    "Recall at k is the fraction of queries with a correct match among the k nearest of all scored "
    "candidates. The 95% confidence intervals are over {}."
)
_COSINES_PER_CHUNK = 2**24


@dataclass(frozen=True)
class Ranking:
    """The result of retrieval in one direction, such as from images to reports."""

    title: str
    ranks: Array
    """The rank of each query's best correct match, from 1. A NaN is not scored."""
    groups: Sequence[Hashable]
    """The patient or term of each query. The intervals are over these, not the candidates."""
    candidates: int

    @cached_property
    def recalls(self) -> dict[int, Estimate | None]:
        ranks, groups = self.ranks[:, None], Patients(self.groups)
        queries = np.isfinite(ranks)
        return {k: Estimates.of_proportion(ranks <= k, queries, groups).macro() for k in TOP_K}


def recalls(rankings: Mapping[str, Ranking]) -> dict[str, Estimate | None]:
    return {f"{name}_at_{k}": rankings[name].recalls[k] for name in rankings for k in TOP_K}


def recall_table(rankings: Mapping[str, Ranking]) -> list[dict[str, str]]:
    return [
        {"Retrieval": ranking.title, "Candidates": f"{ranking.candidates:,}"}
        | {f"Recall at {k}": with_interval(recall) for k, recall in ranking.recalls.items()}
        for ranking in rankings.values()
    ]


def report_ranks(
    images: Array, texts: Sequence[str], embed: Callable[[Sequence[str]], Array]
) -> Array:
    """Returns (cases, 2) image-to-report and report-to-image ranks, from (cases, E) `images`.

    Reports that differ only in letter case are one report, which any of its images matches. It is
    a query once, at its first case, and has the rank NaN at the others.
    """
    image_ids = np.array(group_indices([text.casefold() for text in texts]))
    report_ids, firsts = np.unique(image_ids, return_index=True)
    reports = embed([texts[case] for case in firsts])
    ranks = np.full((len(texts), 2), np.nan)
    ranks[:, 0] = match_ranks(images, image_ids, reports, report_ids)
    ranks[firsts, 1] = match_ranks(reports, report_ids, images, image_ids)
    return ranks


def match_ranks(queries: Array, query_ids: Array, candidates: Array, candidate_ids: Array) -> Array:
    """Returns the rank of each query's nearest candidate with the same id. Ties rank last."""
    ranks, per_chunk = [], max(1, _COSINES_PER_CHUNK // len(candidates))
    for start in range(0, len(queries), per_chunk):
        cosines = queries[start : start + per_chunk] @ candidates.T
        correct = query_ids[start : start + per_chunk, None] == candidate_ids
        best = np.where(correct, cosines, -np.inf).max(1, keepdims=True)
        ranks.append(1 + (~(cosines < best) & ~correct).sum(1))
    return np.concatenate(ranks)
