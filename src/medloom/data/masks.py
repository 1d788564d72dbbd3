"""Reads a case's masks, in any supported form, as one reoriented label map.

Overlapping labels are stored in it with an extra value for each combination.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from medloom.core.errors import counted
from medloom.data.cases import Case, Problem, Source
from medloom.data.chunks import in_memory_order
from medloom.data.grids import aligned_mask, bounding_box, locate_in_scan
from medloom.data.labels import IGNORED, MAX_VALUE, Labels, label_key
from medloom.data.stray_greys import MAX_GREY_LEVELS, check_grey_levels, without_stray_greys
from medloom.io.files import UnusableFile
from medloom.io.formats.sat_arrays import read_cropped_mask
from medloom.io.formats.segments import read_segments
from medloom.io.scans import read_label_file
from medloom.io.volume import Array, Volume

Overlaps = dict[int, tuple[int, ...]]
"""Maps each extra value to the labels that overlap there."""
Nesting = dict[int, tuple[int, ...]]
"""Maps a label to the labels that it contains entirely, as a tumour contains its core."""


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
        return combine_masks(_structures(case, image, warnings), shape, labels, path)
    channels = len(labels) if source.data_set else 1
    stored = _read_aligned(case, image, path, warnings, channels)
    for further in case.further_masks:
        stored = np.where(stored, stored, _read_aligned(case, image, further, warnings, channels))
    if len(stored) > 1:
        masks = ((label, (), channel > 0.5) for label, channel in zip(labels, stored, strict=True))
        return combine_masks(masks, shape, labels, path)
    if source.regions is None:
        return _label_map(stored[0], path, source, warnings), {}
    value_names = {value: str(value) for values in source.regions.values() for value in values}
    label_map = _label_map(stored[0], path, replace(source, labels=value_names), warnings)
    regions = ((label, (), np.isin(label_map, values)) for label, values in source.regions.items())
    mask, overlaps = combine_masks(regions, shape, labels, path)
    mask[label_map == IGNORED] = IGNORED
    return mask, overlaps


def _read_aligned(
    case: Case, image: Volume, path: Path, warnings: list[Problem], channels: int = 1
) -> Array:
    messages: list[str] = []
    mask = read_label_file(path, image.grid, channels, messages)
    if image.grid.is_single_slice:
        mask = _without_blur(mask, case, path, messages)
    warnings += (Problem(path, "warning", message) for message in messages)
    return aligned_mask(image, mask, path, case.orientation)


def _without_blur(mask: Volume, case: Case, path: Path, messages: list[str]) -> Volume:
    source, pixels = case.source, mask.voxels[0, ..., 0]
    declared = source.regions.values() if source.regions else [source.labels or ()]
    values = {0, source.ignore, *(value for group in declared for value in group)}
    cleaned = without_stray_greys(pixels)
    if cleaned is not None and (case.structures or not values.issuperset(np.unique(pixels))):
        messages.append(
            "has stray grey values from blurred edges, which are read as the nearest label. "
            "If they are labels, name them in a labels.json."
        )
        pixels = cleaned
    if len(values) <= MAX_GREY_LEVELS:
        check_grey_levels(pixels, path)
    return Volume(pixels[None, ..., None], mask.affine)


def with_one_note_for_masks(problems: Sequence[Problem], cases: Iterable[Case]) -> list[Problem]:
    """Merges the warnings that many masks share, as they come from how the data set was saved."""
    masks = {
        path
        for case in cases
        for path in (case.mask, *case.further_masks, *(s.path for s in case.structures))
    }
    shared: dict[str, list[Problem]] = defaultdict(list)
    others: list[Problem] = []
    for problem in problems:
        is_note = problem.severity == "warning" and problem.path in masks
        (shared[problem.message] if is_note else others).append(problem)
    for message, (first, *rest) in shared.items():
        more = f" The same holds for {counted(len(rest), 'more mask')}." if rest else ""
        others.append(replace(first, message=message + more))
    return others


def _structures(
    case: Case, image: Volume, warnings: list[Problem]
) -> Iterator[tuple[int, tuple[slice, ...], Array]]:
    values = {label_key(name): value for value, name in (case.source.labels or {}).items()}
    grid, series = image.reoriented(case.orientation).grid, case.series_of(case.images[0])
    acquired = series.uneven_indices if series else ()
    for path, name in ((structure.path, structure.name) for structure in case.structures):
        if name is None:
            messages: list[str] = []
            for segment, part in read_segments(path, image.grid, messages, acquired):
                if part.voxels.any():
                    yield values[label_key(segment)], *locate_in_scan(grid, part, path)
            warnings += (Problem(path, "warning", message) for message in messages)
            continue
        stored = _read_aligned(case, image, path, warnings)[0]
        if not stored.any():
            continue
        box = tuple(bounding_box(stored))
        stored = stored[box]
        inside = stored != 0
        if len(present := values_in(_label_map(stored[inside], path, Source(path), []))) > 1:
            raise UnusableFile(
                path,
                f"holds the values {present[0]} and {present[1]}, but should mask a single "
                "structure. Keep one value, or give it as the scan's label map.",
            )
        yield values[label_key(unquote(name))], box, stored > 0.5


def _label_map(stored: Array, path: Path, source: Source, warnings: list[Problem]) -> Array:
    """Validates a label map and returns it as int16, with the ignore label set to `IGNORED`."""
    mask = np.empty_like(stored, np.int16)
    with in_memory_order(stored, mask, writable=True) as chunks:
        for values, labels in chunks:
            labels[...] = _whole_numbers(values, path)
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


def _whole_numbers(values: Array, path: Path) -> Array:
    if values.dtype.kind != "f" and values.min() >= 0 and values.max() <= MAX_VALUE:
        return values
    rounded = np.rint(values)
    valid = (abs(values - rounded) < 0.01) & (rounded >= 0) & (rounded <= MAX_VALUE)
    if not valid.all():
        raise UnusableFile(
            path,
            f"holds the value {values[~valid][0]:.6g}, but labels are whole numbers from 0 to "
            f"{MAX_VALUE}. Export it again, with nearest-neighbour resampling.",
        )
    return rounded


def values_in(mask: Array) -> list[int]:
    """Returns the positive values of a label map, in ascending order."""
    values: set[int] = set()
    for chunk in in_memory_order(mask):
        changes = chunk[1:][chunk[1:] != chunk[:-1]]
        values.update([int(chunk[0])], np.unique(changes).tolist())
    return sorted(value for value in values if value > 0)


def combine_masks(
    masks: Iterable[tuple[int, tuple[slice, ...], Array]],
    shape: tuple[int, ...],
    labels: Labels,
    path: Path,
) -> tuple[Array, Overlaps]:
    """Merges binary masks into one label map. Each is given as (label, box, mask in that box)."""
    label_map, max_label = np.zeros(shape, np.int16), max(labels)
    values: dict[tuple[int, ...], int] = {}
    overlaps: Overlaps = {}
    for label, box, inside in masks:
        before = label_map[box][inside]
        after = np.full(max_label + len(overlaps) + 1, label, np.int16)
        for value in values_in(before):
            if label in (present := overlaps.get(value, (value,))):
                after[value] = value
                continue
            new = values.setdefault((*present, label), max_label + len(overlaps) + 1)
            if new > MAX_VALUE:
                raise UnusableFile(path, f"has labels that overlap in over {MAX_VALUE:,} ways.")
            after[value], overlaps[new] = new, (*present, label)
        label_map[box][inside] = after[before]
    return label_map, overlaps


def values_of(labels: Collection[int], overlaps: Overlaps) -> list[int]:
    """Returns the label map values that include any of `labels`."""
    shared = (value for value, members in overlaps.items() if not {*members}.isdisjoint(labels))
    return [*labels, *shared]


def labels_at(values: Iterable[int], overlaps: Overlaps) -> tuple[int, ...]:
    return tuple(sorted({label for value in values for label in overlaps.get(value, (value,))}))


def nested_labels(sets: Iterable[Collection[str]], labels: Labels) -> Nesting:
    """Finds nested labels: a label lies inside another if it never occurs without it.

    `sets` lists each combination of label names that occurs at some voxel.
    """
    values = {label_key(name): value for value, name in labels.items()}
    enclosing: dict[int, set[int]] = {}
    for names in sets:
        present = {values[key] for key in map(label_key, names) if key in values}
        for value in present:
            enclosing[value] = enclosing.get(value, present) & present
    nesting = {
        outer: tuple(sorted(inner for inner in enclosing if outer in enclosing[inner] - {inner}))
        for outer in labels
    }
    return {outer: inner for outer, inner in nesting.items() if inner}


def with_nested(label: int, nesting: Nesting) -> list[int]:
    """Returns the values of a predicted label map that make up this label."""
    return [label, *nesting.get(label, ())]


def classes_of_overlaps(
    table: Array, overlaps: Overlaps, labels: Labels, nesting: Nesting
) -> Array:
    """Extends a `class_numbers` table to overlaps, where the innermost or else last label wins."""
    depths = [-1, *(sum(value in inner for inner in nesting.values()) for value in labels)]
    extended = np.full(max([len(table) - 2, *overlaps]) + 2, IGNORED, np.int16)
    extended[: len(table) - 1] = table[:-1]
    for value, members in overlaps.items():
        extended[value] = max(table[[*members]], key=lambda number: (depths[number], number))
    return extended
