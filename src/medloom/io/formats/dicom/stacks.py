"""Groups DICOM slices into parallel stacks, and orders them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from medloom.io.files import UnusableFile
from medloom.io.formats.dicom.files import opened, stored_frames
from medloom.io.formats.dicom.headers import Header, Plane, frame_variants
from medloom.io.volume import Array

SAME_POSITION_MM = 0.01
MAX_SLICE_GAP_MM = 20
"""Slices that are all further apart were selected from a scan, and do not form a volume."""


class Slice(NamedTuple):
    header: Header
    frame: int
    plane: Plane


def group_stacks(headers: Iterable[Header]) -> Iterator[list[Slice]]:
    """Yields the parallel slices of each series, sorted along their normal."""
    groups: dict[object, dict[tuple[float, ...], list[Slice]]] = defaultdict(dict)
    for header in headers:
        fallback_key = None if header.series[0] else (header.path.parent, header.description)
        by_orientation = groups[
            header.series, header.patient, header.study, header.size, fallback_key
        ]
        for frame, plane in enumerate(header.planes):
            assert plane
            matches = (
                known
                for known in by_orientation
                if known == plane.steps or np.allclose(known, plane.steps, atol=1e-3)
            )
            by_orientation.setdefault(next(matches, plane.steps), []).append(
                Slice(header, frame, plane)
            )
    for stack in (stack for by_orientation in groups.values() for stack in by_orientation.values()):
        stack = [stack[index] for index in np.argsort(_offsets_along_normal(stack), kind="stable")]
        # A series may span folders. If positions repeat, each folder is a separate scan or a copy.
        by_folder = defaultdict(list)
        for image in stack:
            by_folder[image.header.path.parent].append(image)
        steps = np.diff(_offsets_along_normal(stack))
        repeats = np.sum(steps < SAME_POSITION_MM)
        if len(by_folder) < len(stack) and 2 * repeats > min(map(len, by_folder.values())):
            yield from (part for part in by_folder.values() if len(part) > 1)
        elif (steps <= MAX_SLICE_GAP_MM).any():
            yield stack


def plane_normal(plane: Plane) -> Array:
    normal = np.cross(plane.steps[:3], plane.steps[3:])
    return normal / (np.linalg.norm(normal) or 1)


def _offsets_along_normal(stack: Sequence[Slice]) -> Array:
    return np.array([image.plane.position for image in stack]) @ plane_normal(stack[0].plane)


def split_repeats(stack: list[Slice]) -> list[tuple[list[Slice], list[str]]]:
    """Drops duplicate files, and splits echoes, time points and the like into separate volumes."""
    levels = np.cumsum([0, *(np.diff(_offsets_along_normal(stack)) >= SAME_POSITION_MM)]).tolist()
    if levels[-1] == len(stack) - 1:
        return [(stack, [])]
    signatures: dict[tuple[Path, int], tuple[dict[str, str], int]] = {}
    differ_in_syntax = len({image.header.syntax for image in stack}) > 1
    for path, images in groupby(sorted(stack, key=slice_path), slice_path):
        with opened(path) as dataset:
            decoded = (frame.astype(float).tobytes() for frame in stored_frames(dataset, [0], path))
            content = hash(next(decoded) if differ_in_syntax else dataset.get("PixelData"))
            signatures |= {(path, n): (frame_variants(dataset, n), content) for _, n, _ in images}
    distinct: dict[object, tuple[int, dict[str, str], Slice]] = {}
    for level, image in zip(levels, stack, strict=True):
        variants, content = signatures[image.header.path, image.frame]
        distinct.setdefault(
            (level, content, image.frame, *variants.values()), (level, variants, image)
        )
    kept = [*distinct.values()]
    if len(kept) == levels[-1] + 1:
        return [([image for *_, image in kept], [])]
    for keyword in kept[0][1]:
        parts = defaultdict(list)
        for level, variants, image in kept:
            parts[variants[keyword]].append((level, image))
        if all(len(dict(part)) == len(part) > 1 for part in parts.values()):
            warning = f"is one of {len(parts)} volumes in its series; its {keyword} is"
            return [([*dict(parts[key]).values()], [f"{warning} {key}."]) for key in sorted(parts)]
    repeats = max(Counter(level for level, *_ in kept).values())
    raise UnusableFile(
        stack[0].header.path,
        f"belongs to a series with {repeats} different images at one position, such as time "
        "points. Export one volume to a separate folder.",
    )


def slice_path(image: Slice) -> Path:
    return image.header.path
