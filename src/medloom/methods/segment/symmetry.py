"""What the label names and the training masks say about left and right.

A name alone is not enough: the left ventricle is no mirror image of the right one, and a liver is
on one side without saying so.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np

from medloom.data.labels import Labels, label_key
from medloom.data.preprocessing.volumes import CachedVolume
from medloom.engine.batches import evenly_spaced
from medloom.io.volume import Array
from medloom.tasks.tta import opposite_indices, other_side

MAX_CASES = 32
MAX_TILT_DEGREES = 20
"""The line between a left and a right structure is at most this far from the left-right axis."""
MAX_SIZE_RATIO = 1.25
"""Mirror images differ by at most this in their extent along each principal axis."""
MAX_CONTRAST = 0.5
"""Their mean normalised intensities differ by at most this."""
MIN_AGREEMENT = 0.8
"""A label is on one side if it is so in this fraction of the cases."""


class _Structure(NamedTuple):
    centre_mm: Array
    """From the centre of the scan."""
    std_mm: Array
    """Along the scan's axes."""
    log_extents: Array
    """Along its own principal axes."""
    intensities: Array


_Case = Mapping[str, _Structure]


@dataclass(frozen=True)
class Symmetry:
    pairs: tuple[tuple[str, str], ...]
    """The labels that are each other's mirror image, by their names and their masks."""
    can_flip: bool
    """Whether a scan that is flipped left to right, with `pairs` swapped, is a plausible scan."""
    can_turn: bool
    """Whether every label could be told from the others in a scan of unknown orientation."""

    @classmethod
    def of(cls, scans: Sequence[CachedVolume], labels: Labels, axis: int) -> Self:
        """`axis` runs between left and right."""
        labelled = [scan for scan in scans if scan.checked.stats.mask_values]
        cases = [_structures(labelled[n]) for n in evenly_spaced(len(labelled), MAX_CASES)]
        names = [*labels.values()]
        named = [(names[a], names[b]) for a, b in enumerate(opposite_indices(names)) if a < b]
        pairs = tuple(pair for pair in named if _are_mirror_images(cases, pair, axis))
        is_lone = any(other_side(name) and not any(name in p for p in named) for name in names)
        others = [name for name in names if not any(name in pair for pair in pairs)]
        is_sided = any(other_side(name) or _is_on_one_side(cases, name, axis) for name in others)
        has_twins = any(_are_mirror_images(cases, pair, axis) for pair in combinations(names, 2))
        is_lateral = any(_are_side_by_side(_differences(cases, pair), axis) for pair in named)
        return cls(pairs, not is_sided, can_turn=not (is_lone or has_twins or is_lateral))


def _structures(scan: CachedVolume) -> _Case:
    labels, spacing, structures = scan.checked.labels, np.array(scan.spacing_mm), {}
    for value, voxels in scan.centres().items():
        if value in labels:  # the other values stand for overlaps
            points = (voxels - (np.array(scan.shape) - 1) / 2) * spacing
            covariance = np.cov(points.T) + np.diag(spacing**2 / 12)  # a voxel is not a point
            structures[label_key(labels[value])] = _Structure(
                points.mean(0),
                np.sqrt(covariance.diagonal()),
                np.log(np.linalg.eigvalsh(covariance)) / 2,
                scan.image()[:, *voxels[::10].T].mean(1),
            )
    return structures


def _differences(cases: Sequence[_Case], pair: tuple[str, str]) -> _Structure | None:
    """Returns each field's difference, with a row for each case that has both structures."""
    first, second = map(label_key, pair)
    rows = [map(np.subtract, c[first], c[second]) for c in cases if first in c and second in c]
    return _Structure(*map(np.array, zip(*rows, strict=True))) if rows else None


def _are_side_by_side(differences: _Structure | None, axis: int) -> bool:
    if differences is None:
        return False
    offsets = differences.centre_mm
    cosines = offsets[:, axis] / np.linalg.norm(offsets, axis=1).clip(1e-6)
    return _mostly_beyond(cosines, np.cos(np.radians(MAX_TILT_DEGREES)))


def _are_mirror_images(cases: Sequence[_Case], pair: tuple[str, str], axis: int) -> bool:
    if not ((differences := _differences(cases, pair)) and _are_side_by_side(differences, axis)):
        return False
    return bool(
        abs(np.median(differences.log_extents, axis=0)).max() <= np.log(MAX_SIZE_RATIO)
        and abs(np.median(differences.intensities, axis=0)).max() <= MAX_CONTRAST
    )


def _is_on_one_side(cases: Sequence[_Case], name: str, axis: int) -> bool:
    """Compares its position with the scan's centre, and with the centre of all the structures."""
    key, offsets = label_key(name), []
    for case in (case for case in cases if key in case):
        middle = np.mean([structure.centre_mm[axis] for structure in case.values()])
        offsets.append((case[key].centre_mm[axis] - np.array([0, middle])) / case[key].std_mm[axis])
    return any(_mostly_beyond(column, 1) for column in np.transpose(offsets))


def _mostly_beyond(values: Array, bound: float) -> bool:
    """Returns whether most values are above `bound`, or most are below its negative."""
    return bool(max(np.mean(values > bound), np.mean(values < -bound)) >= MIN_AGREEMENT)
