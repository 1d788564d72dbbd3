"""Which DICOM images lie one above the other, and in what order."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from medloom.io.files import UnusableFile
from medloom.io.formats.dicom.decoding import stored_frames
from medloom.io.formats.dicom.files import opened
from medloom.io.formats.dicom.headers import Header, Plane, variants_of
from medloom.io.volume import Array

SAME_PLACE_MM = 0.01
WIDEST_STEP_MM = 20
"""Slices that all lie further apart were picked out of their scan, and are no volume."""


class Slice(NamedTuple):
    header: Header
    frame: int
    plane: Plane


def stacks_of(headers: Iterable[Header]) -> Iterator[list[Slice]]:
    """The parallel slices of each series, in order along their normal."""
    groups: dict[object, dict[tuple[float, ...], list[Slice]]] = defaultdict(dict)
    for header in headers:
        where = None if header.series[0] else (header.path.parent, header.description)
        alike = groups[header.series, header.patient, header.study, header.size, where]
        for frame, plane in enumerate(header.planes):
            assert plane
            near = (
                own
                for own in alike
                if own == plane.steps or np.allclose(own, plane.steps, atol=1e-3)
            )
            alike.setdefault(next(near, plane.steps), []).append(Slice(header, frame, plane))
    for stack in (stack for alike in groups.values() for stack in alike.values()):
        stack = [stack[index] for index in np.argsort(_heights(stack), kind="stable")]
        # A series may be spread over folders. If it repeats there, each holds a scan or a copy.
        by_folder = defaultdict(list)
        for own in stack:
            by_folder[own.header.path.parent].append(own)
        steps = np.diff(_heights(stack))
        repeats = np.sum(steps < SAME_PLACE_MM)
        if len(by_folder) < len(stack) and 2 * repeats > min(map(len, by_folder.values())):
            yield from (own for own in by_folder.values() if len(own) > 1)
        elif (steps <= WIDEST_STEP_MM).any():
            yield stack


def normal_of(plane: Plane) -> Array:
    normal = np.cross(plane.steps[:3], plane.steps[3:])
    return normal / (np.linalg.norm(normal) or 1)


def _heights(stack: Sequence[Slice]) -> Array:
    return np.array([own.plane.position for own in stack]) @ normal_of(stack[0].plane)


def without_repeats(stack: list[Slice]) -> list[tuple[list[Slice], list[str]]]:
    """Copies of a file go. Echoes, time points and their like become a volume each."""
    levels = np.cumsum([0, *(np.diff(_heights(stack)) >= SAME_PLACE_MM)]).tolist()
    if levels[-1] == len(stack) - 1:
        return [(stack, [])]
    facts: dict[tuple[Path, int], tuple[dict[str, str], int]] = {}
    differ_in_syntax = len({own.header.syntax for own in stack}) > 1
    for path, own in groupby(sorted(stack, key=path_of), path_of):
        with opened(path) as dataset:
            decoded = (own.astype(float).tobytes() for own in stored_frames(dataset, [0], path))
            content = hash(next(decoded) if differ_in_syntax else dataset.get("PixelData"))
            facts |= {(path, n): (variants_of(dataset, n), content) for _, n, _ in own}
    distinct: dict[object, tuple[int, dict[str, str], Slice]] = {}
    for level, image in zip(levels, stack, strict=True):
        variants, content = facts[image.header.path, image.frame]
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
        if all(len(dict(own)) == len(own) > 1 for own in parts.values()):
            doubt = f"is one of {len(parts)} volumes in its series; its {keyword} is"
            return [([*dict(parts[key]).values()], [f"{doubt} {key}."]) for key in sorted(parts)]
    most = max(Counter(level for level, *_ in kept).values())
    raise UnusableFile(
        stack[0].header.path,
        f"is of a series with {most} different images at one position, such as time points. "
        "Export one volume to a folder of its own.",
    )


def path_of(image: Slice) -> Path:
    return image.header.path
