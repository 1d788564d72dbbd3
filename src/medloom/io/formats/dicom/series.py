"""Sorts DICOM images into volumes and 2D images, using only their headers."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from medloom.core.errors import counted
from medloom.io import names
from medloom.io.files import UnusableFile, file_name
from medloom.io.formats.dicom.headers import PROJECTIONS, Header
from medloom.io.formats.dicom.stacks import (
    Slice,
    group_stacks,
    plane_normal,
    slice_path,
    split_repeats,
)
from medloom.io.volume import LPS, check_voxels

MAX_DEVIATION_STEPS = 0.2
"""How far a slice may deviate from even spacing, in steps. A missing slice causes a third."""
MAX_SCOUT_SLICES = 10
_SCOUT = re.compile(r"LOCALI[SZ]ER|SCOUT|TOPOGRAM|SURVIEW|\bSURVEY\b")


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

    @property
    def path(self) -> Path:
        return Path(self.files[0])


@dataclass
class SortResult:
    series: list[Series] = field(default_factory=list)
    errors: list[UnusableFile] = field(default_factory=list)
    left_out: list[tuple[Path, str]] = field(default_factory=list)


def as_image(header: Header) -> Series:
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
    return Series(location, files, frames, affine, *identifiers, tuple(warnings))


def sort_images(headers: Sequence[Header], apart: Collection[str] = ()) -> SortResult:
    """Slices whose names are in `apart` are kept as 2D images."""
    result = SortResult(errors=[header.fault for header in headers if header.fault])
    images = [header for header in headers if header.kind == "image"]
    kept_2d = {
        header.path
        for header in images
        if len(header.planes) == 1 and names.stem(header.path) in apart
    }
    result.series += (as_image(header) for header in images if header.path in kept_2d)
    images = [header for header in images if header.path not in kept_2d]
    positioned = [header for header in images if all(header.planes) and not header.is_colour]
    stacks = [stack for stack in group_stacks(positioned) if not _is_scout(stack)]
    volumes: list[tuple[list[Slice], list[str]]] = []
    single: set[Path] = set()
    for stack in stacks:
        try:
            parts = split_repeats(stack)
        except UnusableFile as error:
            result.errors.append(error)
            continue
        single.update(part[0].header.path for part, _ in parts if len(part) == 1)
        volumes += ((part, warnings) for part, warnings in parts if len(part) > 1)
    locations = _locations([stack for stack, _ in volumes])
    damaged = _damaged_series(headers)
    for (stack, warnings), location in zip(volumes, locations, strict=True):
        # A damaged first or last slice would leave no gap to detect.
        if any((header.path.parent, header.series[0]) in damaged for header, _, _ in stack):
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
    if "MOSAIC" in header.description:
        raise UnusableFile(header.path, "is a mosaic of slices. Convert it first, with dcm2niix.")
    check_voxels(header.path, (*header.size, len(stack)))
    positions = np.array([image.plane.position for image in stack])
    step = (positions[-1] - positions[0]) / (len(stack) - 1)
    even_offsets = np.outer(range(len(stack)), step)
    deviations = np.linalg.norm(positions - positions[0] - even_offsets, axis=1)
    if deviations.max() > MAX_DEVIATION_STEPS * np.linalg.norm(step):
        gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
        widest = int(gaps.argmax())
        raise UnusableFile(
            stack[widest].header.path,
            f"is followed by a gap of {gaps[widest]:.3g} mm, where other slices of its series are "
            f"{gaps.min():.3g} mm apart: a slice is missing, or the spacing changes. "
            "Export the complete series, with uniform spacing.",
        )
    tilt = np.degrees(np.arccos(min(1, step @ plane_normal(plane) / np.linalg.norm(step))))
    if tilt > 0.5:
        warning = f"has a gantry tilt of {tilt:.0f}°; some viewers refuse its sheared NIfTI mask."
        warnings = [*warnings, warning]
    affine = np.eye(4)
    affine[:3] = np.column_stack([plane.steps[:3], plane.steps[3:], step, positions[0]])
    files = tuple(str(image.header.path) for image in stack)
    frames, flat = tuple(image.frame for image in stack), tuple((LPS @ affine).ravel().tolist())
    return _series(header, location, files, frames, flat, warnings)
