"""Groups DICOM slices into parallel stacks, and orders them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from medloom.io.formats.dicom.headers import Header, Plane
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
        stack = [stack[index] for index in np.argsort(offsets_along_normal(stack), kind="stable")]
        # A series may span folders. If positions repeat, each folder is a separate scan or a copy.
        by_folder = defaultdict(list)
        for image in stack:
            by_folder[image.header.path.parent].append(image)
        steps = np.diff(offsets_along_normal(stack))
        repeats = np.sum(steps < SAME_POSITION_MM)
        if len(by_folder) < len(stack) and 2 * repeats > min(map(len, by_folder.values())):
            yield from (part for part in by_folder.values() if len(part) > 1)
        elif (steps <= MAX_SLICE_GAP_MM).any():
            yield stack


def plane_normal(plane: Plane) -> Array:
    normal = np.cross(plane.steps[:3], plane.steps[3:])
    return normal / (np.linalg.norm(normal) or 1)


def offsets_along_normal(stack: Sequence[Slice]) -> Array:
    return np.array([image.plane.position for image in stack]) @ plane_normal(stack[0].plane)


def slice_path(image: Slice) -> Path:
    return image.header.path
