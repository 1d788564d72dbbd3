"""Finds near-duplicates among scans, from their signatures."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from medloom.data.signatures import SIDE
from medloom.data.similarity import descriptors, similarities
from medloom.io.volume import Array

MIN_SIMILARITY = 0.7
"""Copies mostly score above 0.8, and the most alike chest X-rays of two people about 0.55."""
NEIGHBOURS = 3
TREES = 32
LEAF_SIZE = 512
BATCH_SIZE = 32


def near_duplicate_pairs(signatures: Sequence[bytes]) -> list[tuple[int, int]]:
    """Returns pairs of indices, the lower first. They connect all copies of an image."""
    first: dict[bytes, int] = {}
    pairs = [(first.setdefault(entry, n), n) for n, entry in enumerate(signatures) if entry]
    # Sorting makes the search independent of the order of the scans.
    distinct = sorted(entry for entry in first if len(entry) == SIDE**2)
    if len(distinct) > 1:
        pairs += ((first[distinct[a]], first[distinct[b]]) for a, b in _matches(tuple(distinct)))
    return sorted((min(pair), max(pair)) for pair in pairs if pair[0] != pair[1])


def near_duplicate_groups(signatures: Sequence[bytes]) -> list[list[int]]:
    """Returns the indices of each set of two or more copies of an image, in ascending order."""
    groups = defaultdict(list)
    for index, group in enumerate(first_linked(len(signatures), near_duplicate_pairs(signatures))):
        groups[group].append(index)
    return [members for members in groups.values() if len(members) > 1]


@lru_cache(maxsize=1)  # a command asks about the same scans for its splits and for its warnings
def _matches(signatures: tuple[bytes, ...]) -> list[tuple[int, int]]:
    """Compares each thumbnail with its nearest neighbours outside its group, until none grows.

    One round is not enough, since the neighbours of an image with many copies are all copies.
    """
    count = len(signatures)
    thumbnails = np.frombuffer(b"".join(signatures), np.uint8).reshape(count, SIDE, SIDE)
    vectors = np.concatenate([*map(descriptors, _batches(thumbnails))])
    rng = np.random.default_rng(0)
    trees = range(TREES if count > LEAF_SIZE else 1)
    leaves = [leaf for _ in trees for leaf in _leaves(vectors, np.arange(count), rng)]
    matches: list[tuple[int, int]] = []
    groups, is_query = np.arange(count), np.ones(count, bool)
    while is_query.any():
        known = len(matches)
        for pairs in _batches(_candidates(vectors, leaves, groups, is_query)):
            scores = similarities(thumbnails[pairs[:, 0]], thumbnails[pairs[:, 1]])
            matches += map(tuple, pairs[scores >= MIN_SIMILARITY].tolist())
        groups = np.array(first_linked(count, matches))
        is_query = np.isin(groups, groups[[index for index, _ in matches[known:]]])
    return matches


def _leaves(vectors: Array, indices: Array, rng: np.random.Generator) -> list[Array]:
    """Builds a random projection tree. It splits at the median, however alike the images are."""
    if len(indices) <= LEAF_SIZE:
        return [indices]
    # Along a direction in which the images vary much, a split seldom separates two copies.
    sample = vectors[rng.choice(indices, 32)]
    direction = np.linalg.svd(sample - sample.mean(0), full_matrices=False).Vh[0]
    halves = np.array_split(indices[np.argsort(vectors[indices] @ direction, stable=True)], 2)
    return [leaf for half in halves for leaf in _leaves(vectors, half, rng)]


def _candidates(vectors: Array, leaves: Sequence[Array], groups: Array, is_query: Array) -> Array:
    """Pairs each query with its nearest neighbours in other groups, among those in its leaves."""
    neighbours = np.zeros((len(vectors), NEIGHBOURS), int)
    nearness = np.full(neighbours.shape, -1, np.float32)
    for leaf in leaves:
        queries = leaf[is_query[leaf]]
        cosines = vectors[queries] @ vectors[leaf].T
        cosines[groups[queries, None] == groups[leaf]] = -1
        rows = np.arange(len(queries))
        for _ in range(NEIGHBOURS):
            columns, worst = cosines.argmax(1), nearness[queries].argmin(1)
            found, values = leaf[columns], cosines[rows, columns]
            is_new = (neighbours[queries] != found[:, None]) | (nearness[queries] < 0)
            is_better = is_new.all(1) & (values > nearness[queries, worst])
            slots = queries[is_better], worst[is_better]
            neighbours[slots], nearness[slots] = found[is_better], values[is_better]
            cosines[rows, columns] = -1
    pairs = np.column_stack([np.nonzero(nearness >= 0)[0], neighbours[nearness >= 0]])
    return np.unique(np.sort(pairs), axis=0)


def first_linked(count: int, links: Iterable[tuple[int, int]]) -> list[int]:
    """Returns, for each of `count` items, the first item of its connected component."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ends = np.array([*links], int).reshape(-1, 2).T
    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), (count, count))
    _, components = connected_components(graph, directed=False)
    return np.unique(components, return_index=True)[1][components].tolist()


def _batches(array: Array) -> Iterator[Array]:
    return (array[start : start + BATCH_SIZE] for start in range(0, len(array), BATCH_SIZE))
