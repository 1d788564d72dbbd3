"""The terms that a run learns, and where each scan's mask holds them."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from medloom.core.console import warn
from medloom.core.errors import UserError, did_you_mean
from medloom.data.labels import label_key
from medloom.data.overlaps import values_of
from medloom.data.preprocessing.volume_cache import CachedVolume
from medloom.data.terms import terms_of
from medloom.inference.settings import TermSettings
from medloom.io.volume import Array

Structures = dict[int, list[int]]
"""For each term's number, the values of a scan's mask that make it up."""


def data_set_of(scan: CachedVolume) -> Hashable:
    return scan.checked.case.source.key


class Vocabulary:
    def __init__(self, scans: Sequence[CachedVolume], settings: TermSettings) -> None:
        self.settings = settings
        self.set_sizes = Counter(map(data_set_of, scans))
        self._shown: dict[Hashable, set[str]] = defaultdict(set)
        seen_in: dict[str, set[str]] = {}
        for scan in scans:
            facts = scan.checked.stats
            for term, labels in terms_of(scan.checked.case.source, settings.rename).items():
                seen_in.setdefault(term, set())
                if not {*labels}.isdisjoint(facts.mask_values):
                    self._shown[data_set_of(scan)].add(term)
                    seen_in[term].update(facts.modalities)
        self.modalities = {term: tuple(sorted(own)) for term, own in seen_in.items() if own}
        self.terms = list(self.modalities)
        self._numbers = {term: number for number, term in enumerate(self.terms)}

        others = {label_key(term): own for term, own in settings.synonyms.items()}
        wordings = [[term, *map(label_key, others.get(term, ()))] for term in self.terms]
        self.texts = [*dict.fromkeys(text for own in (self.terms, *wordings) for text in own)]
        """The terms, and then their synonyms."""
        places = {text: place for place, text in enumerate(self.texts)}
        self.wordings = [[places[text] for text in own] for own in wordings]

    def check(self, scans: Sequence[CachedVolume], inherited: TermSettings) -> None:
        for term in self.settings.synonyms.keys() - inherited.synonyms.keys():
            if label_key(term) not in self._numbers:
                raise UserError(
                    f"terms.synonyms names {term}, which no training mask holds. "
                    + did_you_mean(term, self.terms)
                )
        for scan in {id(own.checked.case.source): own for own in scans}.values():
            listed = terms_of(scan.checked.case.source, self.settings.rename).keys() & self.terms
            if unshown := sorted(listed - self._shown[data_set_of(scan)]):
                warn(
                    f"no training mask of {scan.checked.case.source.name} holds "
                    f"{', '.join(unshown)}. There that is taken as unknown, not as absent."
                )

    def structures(self, scan: CachedVolume) -> Structures:
        """Those that the scan's data set really annotates, whether or not this scan has them."""
        shown = self._shown.get(data_set_of(scan), self._numbers)
        return {
            self._numbers[term]: values_of(labels, scan.checked.stats.overlaps)
            for term, labels in terms_of(scan.checked.case.source, self.settings.rename).items()
            if term in shown
        }

    def draw_text(self, term: int, rng: np.random.Generator) -> int:
        """A place in `texts`."""
        return self.wordings[term][rng.integers(len(self.wordings[term]))]


def present(structures: Structures, values: Array | Sequence[int]) -> list[int]:
    """The terms that any of a mask's `values` belongs to."""
    held = set(np.asarray(values).tolist())
    return [term for term, own in structures.items() if not held.isdisjoint(own)]


def masks_of(mask: Array, structures: Structures, terms: Sequence[int], count: int) -> Array:
    """(count, X, Y, Z): that of each term, and then empty ones."""
    masks = np.zeros((count, *mask.shape), bool)
    for own, term in zip(masks, terms, strict=False):
        for value in structures[term]:
            own |= mask == value
    return masks


def draw_voxel(scan: CachedVolume, values: Sequence[int], rng: np.random.Generator) -> Array:
    """One of those that have any of the `values`, each as likely."""
    sizes = scan.sizes()
    weights = np.array([sizes.get(value, 0) for value in values], float)
    return rng.choice(scan.centres()[rng.choice(values, p=weights / weights.sum())])
