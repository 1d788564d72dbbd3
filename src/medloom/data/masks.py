"""Reads a case's masks, in any supported form, as one reoriented label map."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from medloom.data.cases import Case, Problem, Source
from medloom.data.grids import aligned_voxels, locate_in_scan
from medloom.data.labels import IGNORED, MAX_VALUE, label_key
from medloom.data.overlaps import Overlaps, combine_masks
from medloom.io.files import UnusableFile
from medloom.io.formats.sat_arrays import read_cropped_mask
from medloom.io.formats.segments import read_segments
from medloom.io.scans import read_label_file
from medloom.io.volume import Array, Volume


def read_labels(
    case: Case, image: Volume, warnings: list[Problem]
) -> tuple[Array | None, Overlaps]:
    """`image` is the case's first image, in its stored orientation."""
    source, path = case.source, case.mask
    if path is None:
        return None, {}
    labels, shape = source.labels or {}, image.reoriented(case.orientation).grid.shape
    if case.pieces is not None:
        pieces = (
            (piece.label, *read_cropped_mask(piece.path, piece.start, shape))
            for piece in case.pieces
        )
        return combine_masks(pieces, shape, labels, path)
    if case.structures:
        return combine_masks(_structures(case, image), shape, labels, path)
    channels = len(labels) if source.data_set else 1
    stored = aligned_voxels(
        image, read_label_file(path, image.grid, channels), path, case.orientation
    )
    if len(stored) > 1:
        pairs = zip(labels, stored, strict=True)
        return combine_masks(
            ((label, (), channel > 0.5) for label, channel in pairs), shape, labels, path
        )
    if source.regions is None:
        return _label_map(stored[0], path, source, warnings), {}
    value_names = {value: str(value) for values in source.regions.values() for value in values}
    label_map = _label_map(stored[0], path, replace(source, labels=value_names), warnings)
    regions = ((label, (), np.isin(label_map, values)) for label, values in source.regions.items())
    mask, overlaps = combine_masks(regions, shape, labels, path)
    mask[label_map == IGNORED] = IGNORED
    return mask, overlaps


def _structures(case: Case, image: Volume) -> Iterator[tuple[int, tuple[slice, ...], Array]]:
    values = {label_key(name): value for value, name in (case.source.labels or {}).items()}
    grid = image.reoriented(case.orientation).grid
    for path, name in ((structure.path, structure.name) for structure in case.structures):
        if name is None:
            for segment, part in read_segments(path, image.grid):
                if part.voxels.any():
                    yield values[label_key(segment)], *locate_in_scan(grid, part, path)
            continue
        stored = aligned_voxels(image, read_label_file(path, image.grid), path, case.orientation)[0]
        inside = stored != 0
        if len(present := values_in(_label_map(stored[inside], path, Source(path), []))) > 1:
            raise UnusableFile(
                path,
                f"holds the values {present[0]} and {present[1]}, but should mask a single "
                "structure. Keep one value, or give it as the scan's label map.",
            )
        yield values[label_key(unquote(name))], (), stored > 0.5


def _label_map(stored: Array, path: Path, source: Source, warnings: list[Problem]) -> Array:
    """Validates a label map and returns it as int16, with the ignore label set to `IGNORED`."""
    rounded = np.rint(stored)
    valid = (abs(stored - rounded) < 0.01) & (rounded >= 0) & (rounded <= MAX_VALUE)
    if not valid.all():
        raise UnusableFile(
            path,
            f"holds the value {stored[~valid][0]:.6g}, but labels are whole numbers from 0 to "
            f"{MAX_VALUE}. Export it again, with nearest-neighbour resampling.",
        )
    mask = rounded.astype(np.int16)
    if source.ignore is not None:
        mask[mask == source.ignore] = IGNORED
    if source.labels is None:
        return mask
    present = values_in(mask)
    undeclared = [value for value in present if value not in source.labels]
    if present == undeclared == [255] and len(source.labels) == 1:
        [(value, name)] = source.labels.items()
        warnings.append(Problem(path, "warning", f"holds 0 and 255; 255 is read as {name!r}."))
        mask[mask == 255] = value
    elif undeclared:
        raise UnusableFile(
            path,
            f"holds the value {undeclared[0]}, which is not a label. Declare it, or remove it.",
        )
    return mask


def values_in(mask: Array) -> list[int]:
    return np.flatnonzero(np.bincount(mask[mask > 0])).tolist()
