"""Aligns thick-slice training scans by in-plane rotations and flips, found from their masks."""

from collections.abc import Sequence

import numpy as np

from medloom.data.labels import Labels, label_key
from medloom.data.preprocessing.volumes import CachedVolume
from medloom.data.turns import quarter_turns
from medloom.io.volume import Array

MIN_PRESENCE = 0.9
MIN_OFFSET = 0.5
"""Structures lie side by side if one is this many of its standard deviations off their centre."""
MIN_AGREEMENT = 0.7
"""The scans are left as they are if their layouts agree this well, relative to aligned ones."""
ITERATIONS = 10


def layouts_of(scans: Sequence[CachedVolume], labels: Labels) -> Array:
    """Returns (scans, labels, 2, 3) vectors that turn with a scan. They are 0 for an absent label.

    The first is a structure's offset from the centre of all. The second is its skewness, which
    points to where it tapers.
    """
    columns = {label_key(name): column for column, name in enumerate(labels.values())}
    layouts = np.zeros((len(scans), len(labels), 2, 3))
    for layout, scan in zip(layouts, scans, strict=True):
        names, spacing = scan.checked.labels, np.array(scan.spacing_mm)
        points = {
            columns[label_key(names[value])]: voxels * spacing
            for value, voxels in scan.centres().items()
            if value in names
        }
        for column, cloud in points.items():
            centred = cloud - cloud.mean(0)
            variances = centred.var(0) + spacing**2 / 12  # a voxel is not a point
            offset = cloud.mean(0) - np.mean([*points.values()], axis=(0, 1))
            layout[column] = offset / variances.mean() ** 0.5, (centred**3).mean(0) / variances**1.5
    return layouts


def shows_orientation(layouts: Array) -> bool:
    """Returns whether nearly every scan has the same structures, and they lie side by side."""
    offsets = np.linalg.norm(layouts[:, :, 0], axis=-1)
    return bool((offsets > 0).mean() >= MIN_PRESENCE and np.median(offsets, 0).max() > MIN_OFFSET)


def aligning_turns(layouts: Array, slice_axis: int) -> Array | None:
    """Returns a turn for each scan, or None if they agree as they are."""
    turns, scans = quarter_turns(slice_axis), np.arange(len(layouts))
    turned = np.einsum("slvi,tij->stlvj", layouts, turns).reshape(len(layouts), len(turns), -1)
    mean = turned[0, 0]
    for _ in range(ITERATIONS):
        best = (turned @ mean).argmax(1)
        mean = turned[scans, best].mean(0)
    is_aligned = np.linalg.norm(turned[:, 0].mean(0)) >= MIN_AGREEMENT * np.linalg.norm(mean)
    return None if is_aligned else turns[best]
