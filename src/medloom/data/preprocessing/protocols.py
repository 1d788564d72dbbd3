"""Acquisition protocols: groups of scans with one modality, and a similar spacing and size.

A model of many data sets resamples each protocol to its own spacing. A scan belongs to the protocol
that its header is nearest to, so prediction needs no name of a data set.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from medloom.core.errors import UserError
from medloom.core.settings import Spacing, resolved
from medloom.data.checks import CheckedCase
from medloom.data.preprocessing.fingerprint import typical_spacing
from medloom.data.settings import ModalitySettings, PreprocessingSettings, Protocol
from medloom.io.volume import Array, Grid, slice_axis_of

MAX_RATIO = 2
"""Data sets share a protocol unless a spacing or a side of theirs differs by more than this."""


def fit_protocols(
    settings: PreprocessingSettings, cases: Sequence[CheckedCase], slice_axis: int | None
) -> tuple[Protocol, ...]:
    def geometry(group: Sequence[CheckedCase]) -> Array:
        return np.median([_geometry(checked.grid(slice_axis)) for checked in group], axis=0)

    protocols = []
    for modality in sorted({name for checked in cases for name in checked.stats.modalities}):
        data_sets: dict[Hashable, list[CheckedCase]] = defaultdict(list)
        for checked in cases:
            if modality in checked.stats.modalities:
                plane = slice_axis_of(checked.grid(slice_axis).spacing_mm)
                data_sets[checked.case.source.key, plane].append(checked)
        groups: list[tuple[Array, list[CheckedCase]]] = []
        for members in sorted(data_sets.values(), key=len, reverse=True):
            typical = geometry(members)
            near = (group for first, group in groups if _log_ratios(first, typical).max() <= 1)
            if (group := next(near, None)) is None:
                groups.append((typical, group := []))
            group += members
        given = settings.modalities.get(modality, ModalitySettings()).spacing_mm
        for _, group in groups:
            spacing, size = geometry(group).round(4).tolist()
            target = settings.spacing_mm or given
            if target == "auto":
                target = typical_spacing(group, slice_axis, settings)
            protocols.append(
                Protocol(
                    modality=modality, scan_spacing_mm=spacing, scan_size_mm=size, spacing_mm=target
                )
            )
    return tuple(protocols)


def target_spacing(settings: PreprocessingSettings, modality: str, grid: Grid) -> Spacing:
    """Returns the spacing of the scan's nearest protocol, or else that of its modality."""

    def distance(protocol: Protocol) -> float:
        typical = np.array([protocol.scan_spacing_mm, protocol.scan_size_mm])
        return float(np.linalg.norm(_log_ratios(typical, _geometry(grid))))

    if matching := [entry for entry in resolved(settings.protocols) if entry.modality == modality]:
        return min(matching, key=distance).spacing_mm
    return resolved(settings.modalities[modality].spacing_mm)


def protocol_index(protocols: Sequence[Protocol], modality: str, grid: Grid) -> int:
    """Returns the protocol of a preprocessed scan, by its spacing and then by its size."""
    indices = [index for index, entry in enumerate(protocols) if entry.modality == modality]
    if not indices:
        raise UserError(f"preparation.protocols has none for {modality}. Add one, or write auto.")

    def distance(index: int) -> list[float]:
        expected = np.array([protocols[index].spacing_mm, protocols[index].scan_size_mm])
        return np.linalg.norm(_log_ratios(expected, _geometry(grid)), axis=1).round(2).tolist()

    return min(indices, key=distance)


def _geometry(grid: Grid) -> Array:
    """Returns the spacing and the field of view as (2, 3) millimetres."""
    return np.array([grid.spacing_mm, np.multiply(grid.spacing_mm, grid.shape)])


def _log_ratios(first: Array | Spacing, second: Array | Spacing) -> Array:
    """Returns absolute log ratios, scaled so that a ratio of `MAX_RATIO` gives 1."""
    return abs(np.log(np.divide(first, second))) / np.log(MAX_RATIO)
