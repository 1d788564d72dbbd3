"""How unlike the training scans a scan is, by the distance of its embedding from theirs."""

from collections.abc import Hashable, Sequence

import numpy as np

from medloom.io.typical import TypicalFeatures
from medloom.io.volume import Array

MIN_PATIENTS = 3
MARGIN = 1.5
"""A scan is flagged if it is this many times as far from the mean as nearly all training scans."""


def typical_features(embeddings: Array, patients: Sequence[Hashable]) -> TypicalFeatures | None:
    """Takes the (scans, D) embeddings of some training scans."""
    if len({*patients}) < MIN_PATIENTS or not np.isfinite(embeddings).all():
        return None
    # A scan is nearer to a mean that its patient is part of, so that patient is left out.
    distances = [
        _distance(row, *_mean_and_scale(embeddings[[other != patient for other in patients]]))
        for row, patient in zip(embeddings, patients, strict=True)
    ]
    mean, scale = _mean_and_scale(embeddings)
    if not (limit := MARGIN * np.percentile(distances, 95)):
        return None
    return TypicalFeatures(mean=_rounded(mean), radius=_rounded(limit * scale))


def novelty(embedding: Array, typical: TypicalFeatures | None) -> float | None:
    """Above 1, the scan is unlike the training scans."""
    return (
        _distance(embedding, np.array(typical.mean), np.array(typical.radius)) if typical else None
    )


def _mean_and_scale(embeddings: Array) -> tuple[Array, Array]:
    """A few scans underestimate some features' spread, so each gets a part of the mean spread."""
    std = embeddings.std(0, dtype=np.float64)
    return embeddings.mean(0, dtype=np.float64), std + (0.5 * std.mean() or 1)


def _distance(embedding: Array, mean: Array, scale: Array) -> float:
    return float(np.sqrt(np.mean(((embedding - mean) / scale) ** 2)))


def _rounded(values: Array) -> tuple[float, ...]:
    return tuple(float(f"{value:.5g}") for value in values)
