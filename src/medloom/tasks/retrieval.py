"""How often an image finds its report among all reports, and a report its image."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from medloom.io.volume import Array
from medloom.tasks.bootstrap import Estimate, estimate, numbered, with_interval

DEPTHS = (1, 5, 10)
DIRECTIONS = {"recall": "Image to report", "text_to_image_recall": "Report to image"}
PLACES = ("place_of_report", "place_of_image")
ABOUT_RETRIEVAL = (
    "How often the right answer is among the nearest 1, 5 or 10 of all that were scored, "
    "with 95% intervals. Identical reports count as one."
)
_COSINES_AT_ONCE = 2**24


@dataclass(frozen=True)
class Retrieval:
    """Reports that differ only in letter case are one report, which any of its images matches."""

    places: Array
    """(cases, 2): the right answer's place in each of `DIRECTIONS`, from 1. A tie counts against.

    A report asks once, with its first case, and is NaN for the others.
    """

    @classmethod
    def of(
        cls, images: Array, texts: Sequence[str], embed: Callable[[Sequence[str]], Array]
    ) -> "Retrieval":
        """`images` is (cases, E), and `texts` has each case's report."""
        owners = np.array(numbered([text.casefold() for text in texts]))
        reports_own, firsts = np.unique(owners, return_index=True)
        reports = embed([texts[case] for case in firsts])
        places = np.full((len(texts), 2), np.nan)
        places[:, 0] = places_of_answers(images, owners, reports, reports_own)
        places[firsts, 1] = places_of_answers(reports, reports_own, images, owners)
        return cls(places)

    def rows(self) -> list[dict[str, float]]:
        return [dict(zip(PLACES, own, strict=True)) for own in self.places.tolist()]

    def _hits(self) -> dict[str, Array]:
        return {
            f"{name}_at_{depth}": np.where(np.isnan(places), np.nan, places <= depth)
            for name, places in zip(DIRECTIONS, self.places.T, strict=True)
            for depth in DEPTHS
        }

    def overall(self) -> dict[str, float]:
        return {name: float(np.nanmean(hits)) for name, hits in self._hits().items()}

    def estimates(self, patients: Sequence[Hashable]) -> dict[str, Estimate]:
        """The bootstrap draws the questions anew, and keeps the candidates."""
        found = {name: estimate(hits[:, None], patients) for name, hits in self._hits().items()}
        return {name: own for name, own in found.items() if own}

    def table(self, estimates: dict[str, Estimate]) -> list[dict[str, str]]:
        candidates = int(np.isfinite(self.places[:, 1]).sum()), len(self.places)
        return [
            {"Retrieval": title, "Among": f"{count:,}"}
            | {f"Recall at {n}": with_interval(estimates[f"{name}_at_{n}"]) for n in DEPTHS}
            for (name, title), count in zip(DIRECTIONS.items(), candidates, strict=True)
        ]


def places_of_answers(questions: Array, asking: Array, answers: Array, answering: Array) -> Array:
    """An answer is right where its number in `answering` is the question's in `asking`."""
    places, at_once = [], max(1, _COSINES_AT_ONCE // len(answers))
    for start in range(0, len(questions), at_once):
        cosines = questions[start : start + at_once] @ answers.T
        right = asking[start : start + at_once, None] == answering
        best = np.where(right, cosines, -np.inf).max(1, keepdims=True)
        places.append(1 + (~(cosines < best) & ~right).sum(1))
    return np.concatenate(places)
