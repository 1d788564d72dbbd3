"""The terms that a run learns, and the sampling of scans, patches and prompts for them."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import chain
from typing import TypeVar

import numpy as np

from medloom.core.console import warn
from medloom.core.errors import UserError, did_you_mean
from medloom.core.settings import Shape
from medloom.data.labels import label_key
from medloom.data.masks import values_of
from medloom.data.preprocessing.volumes import CachedVolume
from medloom.data.terms import terms_of
from medloom.inference.settings import TermSettings
from medloom.io.volume import Array
from medloom.methods.sat.settings import SamplingSettings

T = TypeVar("T")
Structures = dict[int, list[int]]
"""For each term's index, the values of a scan's mask that make up its structure."""


def data_set_of(scan: CachedVolume) -> Hashable:
    return scan.checked.case.source.key


class Vocabulary:
    def __init__(self, scans: Sequence[CachedVolume], settings: TermSettings) -> None:
        self.settings = settings
        self.set_sizes = Counter(map(data_set_of, scans))
        self._annotated: dict[Hashable, set[str]] = defaultdict(set)
        seen_in: dict[str, set[str]] = {}
        for scan in scans:
            stats = scan.checked.stats
            for term, labels in terms_of(scan.checked.case.source, settings.rename).items():
                seen_in.setdefault(term, set())
                if not {*labels}.isdisjoint(stats.mask_values):
                    self._annotated[data_set_of(scan)].add(term)
                    seen_in[term].update(stats.modalities)
        self.modalities = {term: tuple(sorted(seen)) for term, seen in seen_in.items() if seen}
        self.terms = list(self.modalities)
        self._indices = {term: index for index, term in enumerate(self.terms)}

        synonyms = {label_key(term): texts for term, texts in settings.synonyms.items()}
        wordings = [[term, *map(label_key, synonyms.get(term, ()))] for term in self.terms]
        self.texts = [*dict.fromkeys(chain(self.terms, *wordings))]
        """The terms, and then their synonyms."""
        text_indices = {text: index for index, text in enumerate(self.texts)}
        self.wordings = [[text_indices[text] for text in texts] for texts in wordings]

    def check(self, scans: Sequence[CachedVolume], inherited: TermSettings) -> None:
        for term in self.settings.synonyms.keys() - inherited.synonyms.keys():
            if label_key(term) not in self._indices:
                raise UserError(
                    f"terms.synonyms names {term}, which no training mask holds. "
                    + did_you_mean(term, self.terms)
                )
        for scan in {id(scan.checked.case.source): scan for scan in scans}.values():
            listed = terms_of(scan.checked.case.source, self.settings.rename).keys() & self.terms
            if missing := sorted(listed - self._annotated[data_set_of(scan)]):
                warn(
                    f"no training mask of {scan.checked.case.source.name} holds "
                    f"{', '.join(missing)}. In that data set it counts as unknown, not as absent."
                )

    def structures(self, scan: CachedVolume) -> Structures:
        """Returns the structures that the scan's data set annotates, present here or not."""
        annotated = self._annotated.get(data_set_of(scan), self._indices)
        return {
            self._indices[term]: values_of(labels, scan.checked.stats.overlaps)
            for term, labels in terms_of(scan.checked.case.source, self.settings.rename).items()
            if term in annotated
        }

    def without_voxels(self, terms: Sequence[str]) -> Structures:
        """Returns the structures of terms that are known to be absent."""
        for term in terms:
            if label_key(term) not in self._indices:
                raise UserError(
                    f"data_sets lists {term} as absent, but no training mask holds it. "
                    + did_you_mean(term, self.terms)
                )
        return {self._indices[label_key(term)]: [] for term in terms}

    def draw_text(self, term: int, rng: np.random.Generator) -> int:
        """Draws the term or one of its synonyms, as an index into `texts`."""
        return self.wordings[term][rng.integers(len(self.wordings[term]))]


def present(structures: Structures, values: Array | Sequence[int]) -> list[int]:
    """Returns the terms to which any of a mask's `values` belongs."""
    held = set(np.asarray(values).tolist())
    return [term for term, members in structures.items() if not held.isdisjoint(members)]


def draw_voxel(scan: CachedVolume, values: Sequence[int], rng: np.random.Generator) -> Array:
    """Draws uniformly from the voxels that have any of the `values`."""
    sizes = scan.sizes()
    weights = np.array([sizes.get(value, 0) for value in values], float)
    return rng.choice(scan.centres()[rng.choice(values, p=weights / weights.sum())])


def by_data_set(values: Mapping[str, T], scans: Sequence[CachedVolume], key: str) -> dict[str, T]:
    """Returns a setting's values by the label key of each data set, all of which must exist."""
    names = {label_key(scan.checked.case.source.name) for scan in scans}
    for name in values:
        if label_key(name) not in names:
            raise UserError(
                f"{key} names {name}, which has no training scan. {did_you_mean(name, names)}"
            )
    return {label_key(name): value for name, value in values.items()}


def scan_weights(
    scans: Sequence[CachedVolume],
    vocabulary: Vocabulary,
    patch_sizes: Sequence[Shape],
    settings: SamplingSettings,
) -> Array:
    """Returns each scan's sampling weight.

    A data set is sampled in proportion to the square root of its number of scans, and a scan in
    proportion to the number of patches that its labels fill.
    """
    factors, weights = by_data_set(settings.data_sets, scans, "sampling.data_sets"), []
    for scan, patch_size in zip(scans, patch_sizes, strict=True):
        name = label_key(scan.checked.case.source.name)
        terms = len(vocabulary.structures(scan))
        repeats = np.maximum(1, scan.labelled_sides() / patch_size).prod()
        repeats = round(max(1, terms / settings.labels_per_draw) * repeats) if terms else 0
        size = vocabulary.set_sizes[data_set_of(scan)]
        weights.append(factors.get(name, 1) * repeats / math.sqrt(size))
    return np.array(weights)


def draw_centre(
    scan: CachedVolume, structures: Structures, settings: SamplingSettings, rng: np.random.Generator
) -> Array | None:
    """Draws a voxel of one uniformly chosen structure, or of any. None means a random patch."""
    values = [*scan.sizes()]
    terms = present(structures, values)
    if not terms or rng.random() >= settings.foreground:
        return None
    return draw_voxel(scan, structures[rng.choice(terms)] if rng.random() < 0.5 else values, rng)


def draw_prompts(
    structures: Structures,
    inside: Sequence[int],
    settings: SamplingSettings,
    rng: np.random.Generator,
) -> list[int]:
    """Draws the terms `inside` the patch, then absent ones that the scan's data set annotates."""
    absent = rng.permutation([term for term in structures if term not in inside]).tolist()
    if inside:
        absent = absent[: int(settings.absent_prompts * len(inside))]
    return [*rng.permutation(inside).tolist(), *absent][: settings.prompts]
