"""The one table of cases that every layout becomes."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Literal

from medloom.io import names
from medloom.io.files import UnusableFile, pretty_path
from medloom.io.formats.dicom.series import Series
from medloom.io.volume import RAS

UNKNOWN = "auto"
"""The modality of a channel whose source names none."""


@dataclass(frozen=True)
class Source:
    """One DATA argument."""

    path: Path
    labels: dict[int, str] | None = None
    """The name of each mask value but 0, or None where the source names none."""
    ignore: int | None = None
    """The mask value of voxels that were left unlabelled."""
    classes: tuple[str, ...] = ()
    """The labels that whole cases have."""
    multi_label: bool = False
    """Whether a case may have several of them, or none."""
    regions: dict[int, tuple[int, ...]] | None = None
    """The stored values that make up each label, where a label is not one value."""
    data_set: str | None = None
    """The name that SAT's lines give. One file of them may hold many sources."""

    @property
    def key(self) -> tuple[Path, str | None]:
        """The same for the sources of one data set."""
        return self.path, self.data_set

    @property
    def name(self) -> str:
        return self.data_set or (self.path.stem if self.path.is_file() else self.path.name)


@dataclass(frozen=True)
class Piece:
    """One label's mask in a file of its own, cut to its box."""

    label: int
    path: Path
    start: tuple[int, ...]


@dataclass(frozen=True)
class Structure:
    """A mask file that is not a numbered label map."""

    path: Path
    name: str | None = None
    """None where the file names its own segments."""


@dataclass(frozen=True, slots=True)
class Case:
    source: Source
    images: tuple[Path, ...]
    """A file a channel, or one 4D file. A DICOM series has its first file here."""
    modalities: tuple[str, ...]
    """One a channel."""
    name: str
    patient: str
    mask: Path | None = None
    split: str | None = None
    channel_names: tuple[str, ...] = ()
    """Such as `t1` and `t2`, where there are several and the source names them."""
    class_labels: dict[str, int] | None = None
    """1 for each class that the case has, −1 for an uncertain one. None if it is unlabelled."""
    report: str | None = None
    """Its report as the table has it: a text, or the path of a text file. None if it is empty."""
    pieces: tuple[Piece, ...] | None = None
    """What the folder `mask` holds, in SAT's converted form."""
    orientation: str = RAS
    """Where the axes are turned to point."""
    series: tuple[Series, ...] = ()
    """What its DICOM files stand for."""
    structures: tuple[Structure, ...] = ()
    """In the place of a label map; `mask` is then their folder, or the first."""

    def series_of(self, path: Path) -> Series | None:
        return next((own for own in self.series if own.files[0] == str(path)), None)

    @property
    def dimensions(self) -> int:
        if self.series:
            return 3 if self.series[0].affine else 2
        return 2 if names.has_suffix(self.images[0], names.IMAGES + names.DICOM) else 3

    @property
    def place(self) -> Path:
        """Where it lies among other scans."""
        series = self.series_of(self.images[0])
        return series.place if series else self.images[0]

    @property
    def scan_key(self) -> tuple[str, ...]:
        """The same for one scan, however it was found, and whichever slices it has."""
        return tuple(
            str(own.place if (own := self.series_of(path)) else path) for path in self.images
        )

    @property
    def patient_key(self) -> tuple[Path, str]:
        """Two sources may both number their patients from 1."""
        return self.source.path, self.patient


@dataclass(frozen=True)
class Problem:
    path: Path
    severity: Literal["error", "warning"]
    """An error makes a case unusable; a warning does not."""
    message: str
    """Words that follow the path."""

    @classmethod
    def of(cls, error: UnusableFile) -> "Problem":
        return cls(error.path, "error", error.reason)

    def __str__(self) -> str:
        return f"{pretty_path(self.path)} {self.message}"


@dataclass
class Discovered:
    cases: list[Case] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def modality_name(text: str) -> str:
    """`ct`, `mr` or `pet` for their usual spellings and sequences; anything else in lower case."""
    words = re.findall(r"[a-z0-9]+", text.lower())
    spellings = {
        "ct": r"(cb|ce|nc)?cta?",
        "pet": r"pe?t|suv",
        "mr": r"mr[ia]?|t[12]\w*|flair|dwi|adc|swi|pd|mprage",
    }
    named = [
        name
        for name, pattern in spellings.items()
        if any(re.fullmatch(pattern, word) for word in words)
    ]
    # `PET/CT` does not say which of the two a file is.
    is_hybrid = len(words) == len(named) == 2 and "pet" in named
    return named[0] if named and not is_hybrid else "_".join(words) or UNKNOWN


def split_channel(path: Path) -> tuple[str, int | None]:
    """nnU-Net's `NAME_0001.nii.gz` as its name and its channel."""
    name = names.stem(path)
    is_2d = names.has_suffix(path, names.IMAGES + names.DICOM)
    found = None if is_2d else re.fullmatch(r"(.+)_(\d{4})", name)
    return (found[1], int(found[2])) if found else (name, None)


def with_unique_names(cases: Sequence[Case]) -> list[Case]:
    return [replace(case, name=name) for case, name in zip(cases, unique_names(cases), strict=True)]


def unique_names(cases: Sequence[Case], taken: Collection[str] = ()) -> list[str]:
    """Each case's name, with as much of its folder as makes it unique, in any letter case."""

    def counts(chosen: Sequence[str]) -> Counter[str]:
        return Counter(name.casefold() for name in (*chosen, *taken))

    # A name of dots alone would lead out of the results' folder.
    short = [case.name if case.name.strip(".") else "scan" for case in cases]
    longer = list(short)
    for depth in count():
        seen = counts(longer)
        alike = [index for index, name in enumerate(longer) if seen[name.casefold()] > 1]
        folders = {
            n: parts[-2 - depth] for n in alike if len(parts := cases[n].place.parts) > depth + 2
        }
        if not folders:
            break
        for index, folder in folders.items():
            longer[index] = f"{folder}/{longer[index]}"
    # What is still alike lies in one folder, like a.nii and a.nii.gz.
    for index in alike:
        numbered = (f"{short[index]}-{number}" for number in count(1))
        longer[index] = next(other for other in numbered if not seen[other.casefold()])
        seen[longer[index].casefold()] = 1
    return longer
