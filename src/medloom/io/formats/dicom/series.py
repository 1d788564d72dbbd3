"""Sorts DICOM images into volumes and 2D images, using only their headers."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from medloom.core.errors import counted
from medloom.io import names
from medloom.io.files import UnusableFile, file_name
from medloom.io.formats.dicom.headers import PROJECTIONS, Header, mosaic_error
from medloom.io.formats.dicom.spacing import first_off_axis, slice_grid
from medloom.io.formats.dicom.stacks import (
    SAME_POSITION_MM,
    Slice,
    group_stacks,
    offsets_along_normal,
    plane_normal,
    slice_path,
)
from medloom.io.formats.dicom.variants import split_volumes
from medloom.io.volume import LPS, check_voxels

MAX_SCOUT_SLICES = 10
_SCOUT = re.compile(r"LOCALI[SZ]ER|SCOUT|TOPOGRAM|SURVIEW|\bSURVEY\b")
_REJOINED = "has a different series UID in each slice. By their positions, they are one volume."


@dataclass(frozen=True, slots=True)
class Series:
    """One volume, or one 2D image."""

    place: Path
    """The path that identifies it: its file, its folder or, if that is shared, a name in it."""
    files: tuple[str, ...]
    """The file of each slice, in order. These are strings because an archive has millions."""
    frames: tuple[int, ...]
    """The index of each slice's frame in its file."""
    affine: tuple[float, ...] | None
    """The flattened affine in row-major order, or None for a 2D image."""
    uid: str
    patient: str
    study: str
    modality: str
    warnings: tuple[str, ...] = ()
    frame_of_reference: str = ""
    uneven_indices: tuple[float, ...] = ()
    """If the slices are resampled to an even spacing, the position of each on the grid's axis."""

    @property
    def path(self) -> Path:
        return Path(self.files[0])


@dataclass
class SortResult:
    series: list[Series] = field(default_factory=list)
    errors: list[UnusableFile] = field(default_factory=list)
    left_out: list[tuple[Path, str]] = field(default_factory=list)


def as_image(header: Header) -> Series:
    if header.is_mosaic:
        raise mosaic_error(header.path)
    if len(header.planes) > 1:
        raise UnusableFile(
            header.path,
            f"holds {len(header.planes)} frames with no positions, like a video. "
            "Save each as a separate file.",
        )
    return _series(header, header.path, (str(header.path),), (0,), None)


def _series(
    first: Header,
    location: Path,
    files: tuple[str, ...],
    frames: tuple[int, ...],
    affine: tuple[float, ...] | None,
    warnings: Sequence[str] = (),
) -> Series:
    identifiers = first.series[0], first.patient, first.study, first.modality
    return Series(
        location, files, frames, affine, *identifiers, tuple(warnings), first.frame_of_reference
    )


def sort_images(headers: Sequence[Header], apart: Collection[str] = ()) -> SortResult:
    """Slices whose names are in `apart` are kept as 2D images."""
    result = SortResult(errors=[header.fault for header in headers if header.fault])
    images = [header for header in headers if header.kind == "image" and not header.is_mosaic]
    mosaics = {(h.path.parent, h.series): h.path for h in reversed(headers) if h.is_mosaic}
    result.errors += map(mosaic_error, reversed(mosaics.values()))
    kept_2d = {
        header.path
        for header in images
        if len(header.planes) == 1 and names.stem(header.path) in apart
    }
    result.series += (as_image(header) for header in images if header.path in kept_2d)
    images = [header for header in images if header.path not in kept_2d]
    positioned = [header for header in images if all(header.planes) and not header.is_colour]
    stacks = [*group_stacks(positioned)]
    rejoined = _stacks_without_shared_uid(positioned)
    rejoined_uids = {stack[0].header.series[0] for stack in rejoined}
    stacks = [stack for stack in stacks + rejoined if not _is_scout(stack)]
    volumes: list[tuple[list[Slice], list[str]]] = []
    single: set[Path] = set()
    for stack in stacks:
        try:
            parts = split_volumes(stack)
        except UnusableFile as error:
            result.errors.append(error)
            continue
        single.update(part[0].header.path for part, _ in parts if len(part) == 1)
        volumes += ((part, warnings) for part, warnings in parts if len(part) > 1)
    locations = _locations([stack for stack, _ in volumes])
    damaged = _damaged_series(headers)
    with_faults = {header.path.parent for header in headers if header.fault}
    for (stack, warnings), location in zip(volumes, locations, strict=True):
        # A damaged first or last slice would leave no gap to detect.
        is_damaged = any((header.path.parent, header.series[0]) in damaged for header, *_ in stack)
        if stack[0].header.series[0] in rejoined_uids:
            is_damaged = stack[0].header.path.parent in with_faults
            warnings = [*warnings, _REJOINED]
        if is_damaged:
            reason = "is left out: a file that may be its slice is damaged."
            result.left_out.append((location, reason))
            continue
        try:
            result.series.append(_volume(stack, location, warnings))
        except UnusableFile as error:
            result.errors.append(error)
    stacked = {image.header.path for stack in stacks for image in stack} - single
    _add_images([header for header in images if header.path not in stacked], bool(stacked), result)
    return result


def _stacks_without_shared_uid(headers: Sequence[Header]) -> list[list[Slice]]:
    """Finds the volumes in which an anonymiser gave each slice its own series UID."""
    counts, groups = Counter(header.series[0] for header in headers), defaultdict(list)
    for header in headers:
        uid, plane = header.series[0], header.planes[0]
        if uid and plane and counts[uid] == len(header.planes) == 1:
            identity = header.patient, header.modality, header.series[1], header.description
            steps = tuple(round(step, 2) for step in plane.steps)
            groups[header.path.parent, identity, steps].append(header)
    stacks = (
        stack
        for first, *others in groups.values()
        if len(others) > 1
        for stack in group_stacks(
            [first, *(replace(other, series=first.series, study=first.study) for other in others)]
        )
    )
    return [*filter(_is_regular, stacks)]


def _is_regular(stack: Sequence[Slice]) -> bool:
    """Single slices of unrelated scans do not lie in a line, mostly at one spacing."""
    steps = np.diff(offsets_along_normal(stack))
    if len(steps := steps[steps >= SAME_POSITION_MM]) < 2:
        return False
    is_repeated = np.isclose(steps[1:], steps[:-1], rtol=0.05)
    positions = np.array([image.plane.position for image in stack])
    return bool(is_repeated.mean() >= 1 / 3) and first_off_axis(positions) is None


def _is_scout(stack: Sequence[Slice]) -> bool:
    """Decides by image type or, for short stacks, by description: a skeletal survey is a scan."""
    description = stack[0].header.description
    return "'LOCALIZER'" in description or (
        len(stack) <= MAX_SCOUT_SLICES and bool(_SCOUT.search(description))
    )


def _damaged_series(headers: Sequence[Header]) -> set[tuple[Path, str]]:
    """Returns the folder and UID of each series that a damaged file may belong to."""
    intact = defaultdict(set)
    for header in headers:
        if len(header.planes) == 1:
            intact[header.path.parent].add(header.series[0])
    damaged = set()
    for header in (header for header in headers if header.fault):
        folder, uid = header.path.parent, header.series[0] if header.series else ""
        # The UID itself may be truncated or missing.
        is_complete = uid and uid in intact[folder]
        candidates = [uid] if is_complete else intact[folder]
        damaged |= {(folder, other) for other in candidates if other.startswith(uid)}
    return damaged


def _add_images(headers: Sequence[Header], beside_volumes: bool, result: SortResult) -> None:
    """Adds the 2D cases. Next to volumes only X-rays count; the rest are scouts and screenshots."""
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
        description = "a localizer" if is_scout else "not a slice of a volume"
        more = f", with {counted(len(others), 'more such file')}" if others else ""
        result.left_out.append((first.path, f"is {description}, and is left out{more}."))


def _locations(stacks: Sequence[list[Slice]]) -> list[Path]:
    def common_path(stack: list[Slice]) -> Path:
        paths = {*map(slice_path, stack)}
        if len(paths) == 1:
            return paths.pop()
        folders = {path.parent for path in paths}
        return next(
            folder
            for folder in stack[0].header.path.parents
            if all(child.is_relative_to(folder) for child in folders)
        )

    common_paths = [common_path(stack) for stack in stacks]
    counts, seen = Counter(common_paths), Counter[Path]()
    locations = []
    for stack, location in zip(stacks, common_paths, strict=True):
        if counts[location] > 1:
            number = file_name(stack[0].header.series[1]) or "series"
            folder = location.parent if location == stack[0].header.path else location
            location = folder / f"{names.stem(location)}-{number}"
            seen[location] += 1
            if seen[location] > 1:
                location = location.with_name(f"{location.name}-{seen[location]}")
        locations.append(location)
    return locations


def _volume(stack: list[Slice], location: Path, warnings: list[str]) -> Series:
    header, _, plane = stack[0]
    step, count, uneven_indices, of_spacing = slice_grid(stack)
    check_voxels(header.path, (*header.size, count))
    warnings = [*warnings, *of_spacing]
    tilt = np.degrees(np.arccos(min(1, step @ plane_normal(plane) / np.linalg.norm(step))))
    if tilt > 0.5:
        warning = f"has a gantry tilt of {tilt:.0f}°; some viewers refuse its sheared NIfTI mask."
        warnings = [*warnings, warning]
    affine = np.eye(4)
    affine[:3] = np.column_stack([plane.steps[:3], plane.steps[3:], step, plane.position])
    files = tuple(str(image.header.path) for image in stack)
    frames, flat = tuple(image.frame for image in stack), tuple((LPS @ affine).ravel().tolist())
    series = _series(header, location, files, frames, flat, warnings)
    return replace(series, uneven_indices=uneven_indices)
