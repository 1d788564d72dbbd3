"""Sorting a heap of DICOM images into volumes and 2D images, by their headers alone."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from medloom.core.errors import counted
from medloom.io import names
from medloom.io.dicom.files import opened
from medloom.io.dicom.headers import PROJECTIONS, Header, Plane, variants_of
from medloom.io.files import UnusableFile, file_name
from medloom.io.limits import check_voxels
from medloom.io.volume import LPS, Array

SAME_PLACE_MM = 0.01
MOST_OFF_STEPS = 0.2
"""How far a slice may lie from an even stack. One that is missing moves another by a third."""
_SCOUT = re.compile(r"LOCALI[SZ]ER|SCOUT|TOPOGRAM|SURVIEW|\bSURVEY\b")


@dataclass(frozen=True, slots=True)
class Series:
    """One volume, or one 2D image."""

    place: Path
    """Stands for it among other scans: its file, its folder or, if shared, a name in that."""
    files: tuple[str, ...]
    """Of each slice, in order. As text, because an archive has millions."""
    frames: tuple[int, ...]
    """Each slice's frame in its file."""
    affine: tuple[float, ...] | None
    """Row by row; None for a 2D image."""
    uid: str
    patient: str
    study: str
    modality: str
    doubts: tuple[str, ...] = ()

    @property
    def path(self) -> Path:
        return Path(self.files[0])


@dataclass
class Sorted:
    series: list[Series] = field(default_factory=list)
    errors: list[UnusableFile] = field(default_factory=list)
    left_out: list[tuple[Path, str]] = field(default_factory=list)


class _Slice(NamedTuple):
    header: Header
    frame: int
    plane: Plane


def as_image(header: Header) -> Series:
    if len(header.planes) > 1:
        raise UnusableFile(
            header.path,
            f"holds {len(header.planes)} frames with no positions, like a film. "
            "Save each as a file of its own.",
        )
    return _series(header, header.path, (str(header.path),), (0,), None)


def _series(
    first: Header,
    place: Path,
    files: tuple[str, ...],
    frames: tuple[int, ...],
    affine: tuple[float, ...] | None,
    doubts: Sequence[str] = (),
) -> Series:
    about = first.series[0], first.patient, first.study, first.modality
    return Series(place, files, frames, affine, *about, tuple(doubts))


def sort_images(headers: Sequence[Header]) -> Sorted:
    result = Sorted(errors=[own.fault for own in headers if own.fault])
    images = [own for own in headers if own.kind == "image"]
    placed = [own for own in images if all(own.planes) and not own.is_colour]
    scouts = {own.path for own in placed if _SCOUT.search(own.description)}
    stacks = [own for own in _stacks(h for h in placed if h.path not in scouts) if len(own) > 1]
    volumes: list[tuple[list[_Slice], list[str]]] = []
    single: set[Path] = set()
    for stack in stacks:
        try:
            parts = _without_repeats(stack)
        except UnusableFile as error:
            result.errors.append(error)
            continue
        single.update(part[0].header.path for part, _ in parts if len(part) == 1)
        volumes += (own for own in parts if len(own[0]) > 1)
    places = _places([stack for stack, _ in volumes])
    spoilt = defaultdict(list)
    for header in (own for own in headers if own.fault):
        spoilt[header.path.parent].append(header.series[0] if header.series else "")
    for (stack, doubts), place in zip(volumes, places, strict=True):
        header = stack[0].header
        # Where a slice at either end is damaged, no gap would show it. Its UID may be cut too.
        uids = spoilt.get(header.path.parent, []) if len(header.planes) == 1 else []
        if any(header.series[0].startswith(own) and (own or place in spoilt) for own in uids):
            result.left_out.append((place, "is left out: one of its slices cannot be read."))
            continue
        try:
            result.series.append(_volume(stack, place, doubts))
        except UnusableFile as error:
            result.errors.append(error)
    stacked = {own.header.path for stack in stacks for own in stack} - single
    _add_images([own for own in images if own.path not in stacked], bool(stacked), result)
    return result


def _add_images(headers: Sequence[Header], beside_volumes: bool, result: Sorted) -> None:
    """Beside volumes, only X-rays are 2D cases. The rest are their scouts and screenshots."""
    strays: dict[tuple[Path, bool], list[Header]] = defaultdict(list)
    for header in headers:
        if beside_volumes and header.modality not in PROJECTIONS:
            strays[header.path.parent, bool(_SCOUT.search(header.description))].append(header)
            continue
        try:
            result.series.append(as_image(header))
        except UnusableFile as error:
            result.errors.append(error)
    for (_, is_scout), (first, *others) in strays.items():
        what = "a localizer" if is_scout else "no slice of a volume"
        more = f", with {counted(len(others), 'more such file')}" if others else ""
        result.left_out.append((first.path, f"is {what}, and is left out{more}."))


def _stacks(headers: Iterable[Header]) -> Iterator[list[_Slice]]:
    """The parallel slices of each series, in order along their normal."""
    groups: dict[object, dict[tuple[float, ...], list[_Slice]]] = defaultdict(dict)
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
            alike.setdefault(next(near, plane.steps), []).append(_Slice(header, frame, plane))
    for stack in (stack for alike in groups.values() for stack in alike.values()):
        stack = [stack[index] for index in np.argsort(_heights(stack), kind="stable")]
        # A series may be spread over folders. If it repeats there, each holds a scan or a copy.
        by_folder = defaultdict(list)
        for own in stack:
            by_folder[own.header.path.parent].append(own)
        repeats = (np.diff(_heights(stack)) < SAME_PLACE_MM).any()
        yield from by_folder.values() if repeats and len(by_folder) < len(stack) else [stack]


def _normal(plane: Plane) -> Array:
    normal = np.cross(plane.steps[:3], plane.steps[3:])
    return normal / (np.linalg.norm(normal) or 1)


def _heights(stack: Sequence[_Slice]) -> Array:
    return np.array([own.plane.position for own in stack]) @ _normal(stack[0].plane)


def _without_repeats(stack: list[_Slice]) -> list[tuple[list[_Slice], list[str]]]:
    """Copies of a file go. Echoes, time points and their like become a volume each."""
    levels = np.cumsum([0, *(np.diff(_heights(stack)) >= SAME_PLACE_MM)]).tolist()
    if levels[-1] == len(stack) - 1:
        return [(stack, [])]
    facts: dict[tuple[Path, int], tuple[dict[str, str], int]] = {}
    for path, own in groupby(sorted(stack, key=_path), _path):
        with opened(path) as dataset:
            content = hash(dataset.get("PixelData"))
            facts |= {(path, n): (variants_of(dataset, n), content) for _, n, _ in own}
    distinct: dict[object, tuple[int, dict[str, str], _Slice]] = {}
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


def _path(image: _Slice) -> Path:
    return image.header.path


def _places(stacks: Sequence[list[_Slice]]) -> list[Path]:
    def home(stack: list[_Slice]) -> Path:
        paths = {*map(_path, stack)}
        if len(paths) == 1:
            return paths.pop()
        folders = {path.parent for path in paths}
        return next(
            folder
            for folder in stack[0].header.path.parents
            if all(own.is_relative_to(folder) for own in folders)
        )

    homes = [home(stack) for stack in stacks]
    sharing, seen = Counter(homes), Counter[Path]()
    places = []
    for stack, place in zip(stacks, homes, strict=True):
        if sharing[place] > 1:
            number = file_name(stack[0].header.series[1]) or "series"
            folder = place.parent if place == stack[0].header.path else place
            place = folder / f"{names.stem(place)}-{number}"
            seen[place] += 1
            place = place.with_name(f"{place.name}-{seen[place]}") if seen[place] > 1 else place
        places.append(place)
    return places


def _volume(stack: list[_Slice], place: Path, doubts: list[str]) -> Series:
    header, _, plane = stack[0]
    if "MOSAIC" in header.description:
        raise UnusableFile(header.path, "is a mosaic of slices. Convert it first, with dcm2niix.")
    check_voxels(header.path, (*header.size, len(stack)))
    positions = np.array([own.plane.position for own in stack])
    step = (positions[-1] - positions[0]) / (len(stack) - 1)
    off = np.linalg.norm(positions - positions[0] - np.outer(range(len(stack)), step), axis=1)
    if off.max() > MOST_OFF_STEPS * np.linalg.norm(step):
        gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
        widest = int(gaps.argmax())
        raise UnusableFile(
            stack[widest].header.path,
            f"is followed by a gap of {gaps[widest]:.3g} mm, where other slices of its series are "
            f"{gaps.min():.3g} mm apart: a slice is missing, or the spacing changes. "
            "Export the series whole, with one spacing.",
        )
    tilt = np.degrees(np.arccos(min(1, step @ _normal(plane) / np.linalg.norm(step))))
    if tilt > 0.5:
        doubts = [
            *doubts,
            f"has a gantry tilt of {tilt:.0f}°; some viewers refuse its sheared NIfTI mask.",
        ]
    affine = np.eye(4)
    affine[:3] = np.column_stack([plane.steps[:3], plane.steps[3:], step, positions[0]])
    files, frames = tuple(str(own.header.path) for own in stack), tuple(own.frame for own in stack)
    return _series(header, place, files, frames, tuple((LPS @ affine).ravel().tolist()), doubts)
