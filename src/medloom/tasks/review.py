"""`review.csv` and `review.html`, which list the predictions with the least confident first."""

import math
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from heapq import heappush, heappushpop
from typing import Any

from medloom.core.console import note
from medloom.core.errors import counted
from medloom.io.files import pretty_path
from medloom.io.outputs import OutputFolder
from medloom.io.predictions import ManifestEntry, digest_of
from medloom.io.tables import write_csv
from medloom.report.figures import ReportFigure
from medloom.report.page import Section, write_page

TABLE, PAGE = REVIEW_FILES = "review.csv", "review.html"
THUMBNAILS, PAGE_ROWS = 12, 500
UNLIKE_TRAINING = "unlike the training scans"
OTHER_MODEL = "predicted by another model"
ADVICE = (
    "Check these first. Confidence ranks the predictions of one model: it is not the probability "
    "of being right, and a confident prediction can be wrong."
)


@dataclass(frozen=True)
class Review:
    confidence: float | None = None
    flags: Sequence[str] = ()
    png_base64: str = ""


class Reviewer:
    """Draws a thumbnail only for the cases that are among the least confident so far."""

    def __init__(self) -> None:
        self._lowest: list[float] = []
        """A heap of the lowest confidences, negated."""

    def review(
        self,
        confidence: float | None,
        novelty: float | None,
        flags: Sequence[str],
        draw: Callable[[], bytes],
    ) -> dict[str, Any]:
        """For a model without probabilities, the confidence comes from `novelty` alone."""
        if confidence is None and novelty is not None:
            confidence = 1 / (1 + novelty**2)
        if confidence is not None and novelty is not None and novelty > 1:
            # A network's probabilities say little about a scan of a kind that it has never seen.
            confidence, flags = confidence / 2, [UNLIKE_TRAINING, *flags]
        png = draw() if confidence is not None and self._is_among_lowest(confidence) else b""
        return asdict(Review(confidence, flags, b64encode(png).decode()))

    def _is_among_lowest(self, confidence: float) -> bool:
        if len(self._lowest) < THUMBNAILS:
            heappush(self._lowest, -confidence)
            return True
        return heappushpop(self._lowest, -confidence) != -confidence


def write_review(
    out: OutputFolder,
    entries: Iterable[ManifestEntry],
    models: Sequence[Sequence[str]],
    legend: Mapping[str, str] | None = None,
) -> None:
    """`models` are the path and the checksum of each model of the present call."""
    checksums = _checksums(models)
    reviews = [(entry.name, _review_of(entry, checksums)) for entry in entries]
    reviews.sort(key=lambda pair: (math.inf if (c := pair[1].confidence) is None else c, pair[0]))
    rows = [
        {"case": name, "confidence": review.confidence, "flags": "; ".join(review.flags)}
        for name, review in reviews
    ]
    with out.writing(TABLE) as path:
        write_csv(path, rows)

    cells = [
        {"Case": name, "Confidence": _text(review.confidence), "Flags": "; ".join(review.flags)}
        for name, review in reviews[:PAGE_ROWS]
    ]
    figures = [
        ReportFigure(name, _caption(review), b64decode(review.png_base64), legend or {})
        for name, review in reviews[:THUMBNAILS]
        if review.png_base64
    ]
    listed = f"The first {PAGE_ROWS}; {TABLE} has all." if len(rows) > PAGE_ROWS else ""
    sections = [
        Section("The least confident", ADVICE, figures=figures),
        Section("All cases", listed, cells, wraps=True),
    ]
    flagged = sum(bool(review.flags) for _, review in reviews)
    facts = {"Cases": f"{len(rows):,}", "Flagged": f"{flagged:,}"}
    with out.writing(PAGE, digest_of(rows)) as path:
        write_page(path, "Predictions to check", facts, sections)
    if flagged:
        note(f"{pretty_path(out.path / PAGE)} flags {flagged:,} of {counted(len(rows), 'case')}.")


def _checksums(models: Sequence[Sequence[str]]) -> set[str]:
    return {checksum for _, checksum in models}


def _review_of(entry: ManifestEntry, checksums: set[str]) -> Review:
    """Another model's confidence is on another scale, so it cannot be ranked with these."""
    review = Review(**entry.review or {})
    is_from_another_model = entry.models and _checksums(entry.models) != checksums
    return Review(flags=[OTHER_MODEL, *review.flags]) if is_from_another_model else review


def _text(confidence: float | None) -> str:
    return "unknown" if confidence is None else f"{confidence:.3f}"


def _caption(review: Review) -> str:
    return "; ".join([f"Confidence {_text(review.confidence)}", *review.flags])
