"""The size and the number of parts of each structure, in training masks and in predictions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from medloom.data.components import Parts
from medloom.data.labels import Labels, label_key, labelled_in
from medloom.data.masks import Nesting, with_nested
from medloom.data.preprocessing.volumes import CachedVolume
from medloom.data.voxel_sets import EncodedLabelMap
from medloom.io.model_folder import ModelInfo
from medloom.io.typical import TypicalStructure
from medloom.io.volume import Array, Grid

MIN_MASKS = 2
SIZE_MARGIN = 1.25
"""A size may exceed the training masks' range by this factor, and by more if they are few."""
MIN_PRESENCE = 0.95


class Structure(NamedTuple):
    size: float
    parts: int


def size_of(voxels: int, grid: Grid) -> float:
    """Images differ in resolution and have no spacing, so an area is relative to the image's."""
    return voxels * (100 / int(np.prod(grid.shape)) if grid.is_single_slice else grid.voxel_ml)


def size_unit(grid: Grid) -> str:
    return "% of the image" if grid.is_single_slice else "mL"


def training_structures(
    scans: Sequence[CachedVolume], labels: Labels
) -> dict[int, list[Structure]]:
    """Measures each label in the masks that hold it."""
    found: dict[str, list[Structure]] = {label_key(name): [] for name in labels.values()}
    for scan in scans:
        grid = Grid(scan.shape, np.diag([*scan.spacing_mm, 1]))
        for name, parts in scan.parts().items():
            found[label_key(name)].append(Structure(size_of(parts.total, grid), parts.major_parts))
    return dict(zip(labels, found.values(), strict=True))


def typical_structures(
    scans: Sequence[CachedVolume], labels: Labels
) -> dict[int, TypicalStructure]:
    annotated = np.sum([labelled_in(scan.checked.labels, labels) for scan in scans], axis=0)
    typical, measured = {}, training_structures(scans, labels).items()
    for (label, masks), count in zip(measured, annotated, strict=True):
        if len(masks) >= MIN_MASKS:
            sizes, parts = zip(*masks, strict=True)
            margin = SIZE_MARGIN + 2 / len(masks)
            typical[label] = TypicalStructure(
                min_size=float(f"{min(sizes) / margin:.3g}"),
                max_size=float(f"{max(sizes) * margin:.3g}"),
                max_parts=max(parts),
                # A label that few scans annotate may belong to another body part.
                is_always_present=bool(len(masks) >= max(MIN_PRESENCE * count, 0.6 * len(scans))),
            )
    return typical


def predicted_parts(classes: Array, labels: Labels, nesting: Nesting) -> dict[int, Parts]:
    """`classes` counts `labels` from 1. A label includes those that are nested within it."""
    index_of = {value: index for index, value in enumerate(labels, start=1)}
    # `VoxelSet` runs along the first axis, which in the transpose is the innermost in memory.
    encoded = EncodedLabelMap(classes.T)
    return {
        value: Parts.of(encoded.voxels_of(index_of[inner] for inner in with_nested(value, nesting)))
        for value in labels
    }


def structure_flags(classes: Array, grid: Grid, info: ModelInfo) -> list[str]:
    """Says how a predicted label map differs from the training masks."""
    if not info.typical_structures:
        return []
    flags, parts = [], predicted_parts(classes, info.labels, info.nesting)
    for label, typical in info.typical_structures.items():
        name, size = info.labels[label], size_of(len(parts[label].voxels), grid)
        name = f"label {name}" if name.isdecimal() else name
        if not size:
            flags += [f"{name} is missing"] * typical.is_always_present
            continue
        if not typical.min_size <= size <= typical.max_size:
            flags.append(f"{name} is unusually {'small' if size < typical.min_size else 'large'}")
        if parts[label].major_parts > typical.max_parts:
            flags.append(f"{name} has {parts[label].major_parts} parts")
    return flags
