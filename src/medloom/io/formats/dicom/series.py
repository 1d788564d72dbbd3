"""Sorting a heap of DICOM images into volumes and 2D images, by their headers alone."""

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
from medloom.io.formats.dicom.stacks import Slice, normal_of, path_of, stacks_of, without_repeats
from medloom.io.volume import LPS, check_voxels

MOST_OFF_STEPS = 0.2
"""How far a slice may lie from an even stack. One that is missing moves another by a third."""
MOST_SCOUT_SLICES = 10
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


def sort_images(headers: Sequence[Header], apart: Collection[str] = ()) -> Sorted:
    """The slices whose names are among `apart` stay 2D images."""
    result = Sorted(errors=[own.fault for own in headers if own.fault])
    images = [own for own in headers if own.kind == "image"]
    chosen = {own.path for own in images if len(own.planes) == 1 and names.stem(own.path) in apart}
    result.series += (as_image(own) for own in images if own.path in chosen)
    images = [own for own in images if own.path not in chosen]
    placed = [own for own in images if all(own.planes) and not own.is_colour]
    stacks = [own for own in stacks_of(placed) if not _is_scout(own)]
    volumes: list[tuple[list[Slice], list[str]]] = []
    single: set[Path] = set()
    for stack in stacks:
        try:
            parts = without_repeats(stack)
        except UnusableFile as error:
            result.errors.append(error)
            continue
        single.update(part[0].header.path for part, _ in parts if len(part) == 1)
        volumes += (own for own in parts if len(own[0]) > 1)
    places = _places([stack for stack, _ in volumes])
    spoilt = _spoilt_series(headers)
    for (stack, doubts), place in zip(volumes, places, strict=True):
        # Where a slice at either end is damaged, no gap would show it.
        if any((own.header.path.parent, own.header.series[0]) in spoilt for own in stack):
            result.left_out.append((place, "is left out: a file that may be its slice is damaged."))
            continue
        try:
            result.series.append(_volume(stack, place, doubts))
        except UnusableFile as error:
            result.errors.append(error)
    stacked = {own.header.path for stack in stacks for own in stack} - single
    _add_images([own for own in images if own.path not in stacked], bool(stacked), result)
    return result


def _is_scout(stack: Sequence[Slice]) -> bool:
    """By its image type or, if it is short, by its description: a skeletal survey is a scan."""
    description = stack[0].header.description
    return "'LOCALIZER'" in description or (
        len(stack) <= MOST_SCOUT_SLICES and bool(_SCOUT.search(description))
    )


def _spoilt_series(headers: Sequence[Header]) -> set[tuple[Path, str]]:
    """The folder and UID of each series that a damaged file may belong to."""
    sound = defaultdict(set)
    for header in (own for own in headers if len(own.planes) == 1):
        sound[header.path.parent].add(header.series[0])
    spoilt = set()
    for header in (own for own in headers if own.fault):
        folder, uid = header.path.parent, header.series[0] if header.series else ""
        # The UID itself may be cut short, or lost.
        is_whole = uid and uid in sound[folder]
        spoilt |= {
            (folder, own) for own in ([uid] if is_whole else sound[folder]) if own.startswith(uid)
        }
    return spoilt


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


def _places(stacks: Sequence[list[Slice]]) -> list[Path]:
    def home(stack: list[Slice]) -> Path:
        paths = {*map(path_of, stack)}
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


def _volume(stack: list[Slice], place: Path, doubts: list[str]) -> Series:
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
    tilt = np.degrees(np.arccos(min(1, step @ normal_of(plane) / np.linalg.norm(step))))
    if tilt > 0.5:
        doubts = [
            *doubts,
            f"has a gantry tilt of {tilt:.0f}°; some viewers refuse its sheared NIfTI mask.",
        ]
    affine = np.eye(4)
    affine[:3] = np.column_stack([plane.steps[:3], plane.steps[3:], step, positions[0]])
    files, frames = tuple(str(own.header.path) for own in stack), tuple(own.frame for own in stack)
    return _series(header, place, files, frames, tuple((LPS @ affine).ravel().tolist()), doubts)
