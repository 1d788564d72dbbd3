"""The cases, sources and problems that the reader of every layout returns."""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Literal

from medloom.io import names
from medloom.io.files import UnusableFile, pretty_path
from medloom.io.formats.dicom.series import Series
from medloom.io.formats.dicom.values import Intensities
from medloom.io.volume import RAS

UNKNOWN = "auto"
"""The modality of a channel whose source does not declare one."""


@dataclass(frozen=True)
class Source:
    """One DATA argument."""

    path: Path
    labels: dict[int, str] | None = None
    """The name of each non-zero mask value, or None if the source declares no names."""
    ignore: int | None = None
    """The mask value of voxels that were left unlabelled."""
    classes: tuple[str, ...] = ()
    """The names of the image-level classes."""
    multi_label: bool = False
    """Whether a case may have any number of classes, rather than exactly one."""
    regions: dict[int, tuple[int, ...]] | None = None
    """The stored values that make up each label, for region-based labels."""
    data_set: str | None = None
    """The data set's name in a SAT JSON Lines file. One such file may hold many sources."""
    label_names: Path | None = field(default=None, compare=False)
    """The file that declares the labels."""

    @property
    def key(self) -> tuple[Path, str | None]:
        """All sources of one data set have the same key."""
        return self.path, self.data_set

    @property
    def name(self) -> str:
        if self.data_set or self.path.is_file():
            return self.data_set or self.path.stem
        # A pattern is named after its last plain folder.
        return next(path.name for path in (self.path, *self.path.parents) if path.is_dir())


@dataclass(frozen=True)
class Piece:
    """One label's mask in a separate file, cropped to its bounding box."""

    label: int
    path: Path
    start: tuple[int, ...]


@dataclass(frozen=True)
class Structure:
    """A mask file that is not a numbered label map."""

    path: Path
    name: str | None = None
    """It is None if the file names its segments itself."""


@dataclass(frozen=True, slots=True)
class Case:
    source: Source
    images: tuple[Path, ...]
    """One file per channel, or one 4D file. A DICOM series is represented by its first file."""
    modalities: tuple[str, ...]
    """The modality of each channel."""
    name: str
    patient: str
    """The patient's id as it was written, or else a name derived from the path."""
    mask: Path | None = None
    split: str | None = None
    channel_names: tuple[str, ...] = ()
    """Names such as `t1` and `t2`, if there are several channels and the source names them."""
    class_labels: dict[str, int] | None = None
    """Maps each positive class to 1 and each uncertain one to −1. It is None if unlabelled."""
    report: str | None = None
    """The table's report cell: a text, the path of a text file, or None if it is empty."""
    pieces: tuple[Piece, ...] | None = None
    """The cropped masks in the folder `mask`, in SAT's converted format."""
    orientation: str = RAS
    """The axis codes that the scan is reoriented to."""
    series: tuple[Series, ...] = ()
    """The DICOM series that the files in `images` represent."""
    structures: tuple[Structure, ...] = ()
    """Mask files used instead of a label map. `mask` is then their folder, or the first file."""
    columns: dict[str, str] | None = field(default=None, compare=False, repr=False)
    """The cells of its table row by heading, except for those of its files and its report."""
    patient_id: str | None = None
    """The id that the data declares, if it does. `discover` normalises its spelling."""
    has_local_id: bool = False
    """Whether the same id means another patient in another source."""
    group: Hashable = field(default=None, compare=False)
    """The `patient_key`, once near-duplicates may have linked the patient to others."""
    value: float | None = None
    """The number that a regression predicts. Its task reads that from the label."""
    further_masks: tuple[Path, ...] = ()
    """Label maps that add to `mask`, as `NAME_mask_1` adds a second lesion to `NAME_mask`."""
    dicom_intensities: Intensities = "standard"
    """How the pixel values of DICOM files are read."""

    def series_of(self, path: Path) -> Series | None:
        return next((series for series in self.series if series.files[0] == str(path)), None)

    @property
    def dimensions(self) -> int:
        if self.series:
            return 3 if self.series[0].affine else 2
        return 2 if _is_2d(self.images[0]) else 3

    @property
    def place(self) -> Path:
        """The path that represents the case: its first image, or the location of its series."""
        series = self.series_of(self.images[0])
        return series.place if series else self.images[0]

    @property
    def scan_key(self) -> tuple[str, ...]:
        """Identifies a scan, regardless of how it was found and which slices it has."""
        return tuple(
            str(series.place if (series := self.series_of(path)) else path) for path in self.images
        )

    @property
    def identity(self) -> Hashable:
        """Identifies the patient: across sources by a declared id, else only within the source."""
        if not self.patient_id:
            return self.source.path, self.patient
        return self.source.key if self.has_local_id else None, self.patient_id

    @property
    def patient_key(self) -> Hashable:
        """Cases with one key are not independent: they are split and resampled together."""
        return self.group or self.identity


@dataclass(frozen=True)
class Problem:
    path: Path
    severity: Literal["error", "warning"]
    """An error makes a case unusable; a warning does not."""
    message: str
    """The rest of a sentence that begins with the path."""

    @classmethod
    def of(cls, error: UnusableFile) -> "Problem":
        return cls(error.path, "error", error.reason)

    def __str__(self) -> str:
        return f"{pretty_path(self.path)} {self.message}"


@dataclass
class Discovered:
    cases: list[Case] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    def __add__(self, other: "Discovered") -> "Discovered":
        return Discovered(self.cases + other.cases, self.problems + other.problems)


def modality_name(text: str) -> str:
    """Normalises common spellings and MR sequences to `ct`, `mr` or `pet`; lower-cases others."""
    words = re.findall(r"[a-z0-9]+", text.lower())
    spellings = {
        "ct": r"(cb|ce|nc)?cta?",
        "pet": r"pe?t|suv",
        "mr": r"mr[ia]?|t[12]\w*|flair|dwi|adc|swi|pd|mprage",
    }
    matches = [name for name in spellings if any(re.fullmatch(spellings[name], w) for w in words)]
    # `PET/CT` and `either_CT_or_MR` do not say which of the two a file is, and `non_CT` is none.
    is_open = len(matches) > 1 and (len(words) == 2 or "or" in words)
    is_denied = len(words) == 2 and words[0] in ("no", "non", "not")
    return matches[0] if matches and not (is_open or is_denied) else "_".join(words) or UNKNOWN


def _is_2d(path: Path) -> bool:
    return names.is_2d_image(path) or names.has_suffix(path, names.DICOM)


def named_modality(word: str) -> str | None:
    """Returns the modality of volumes that a word, such as a channel's name, stands for."""
    return name if (name := modality_name(word)) in ("ct", "mr", "pet") else None


def split_channel(path: Path) -> tuple[str, int | None]:
    """Splits nnU-Net's `NAME_0001.nii.gz` into the case name and the channel index."""
    name = names.stem(path)
    match = None if _is_2d(path) else re.fullmatch(r"(.+)_(\d{4})", name)
    return (match[1], int(match[2])) if match else (name, None)


def with_unique_names(cases: Sequence[Case]) -> list[Case]:
    return [replace(case, name=name) for case, name in zip(cases, unique_names(cases), strict=True)]


def unique_names(cases: Sequence[Case], reserved: Collection[str] = ()) -> list[str]:
    """Prefixes each case's name with enough parent folders to make it unique, ignoring case."""

    def counts(candidates: Sequence[str]) -> Counter[str]:
        return Counter(name.casefold() for name in (*candidates, *reserved))

    # A name made only of dots would point outside the output folder.
    short = [case.name if case.name.strip(".") else "scan" for case in cases]
    longer = list(short)
    for depth in count():
        seen = counts(longer)
        duplicates = [index for index, name in enumerate(longer) if seen[name.casefold()] > 1]
        parts = {index: cases[index].place.parts for index in duplicates}
        folders = {n: parts[n][-2 - depth] for n in duplicates if len(parts[n]) > depth + 2}
        if not folders:
            break
        for index, folder in folders.items():
            longer[index] = f"{folder}/{longer[index]}"
    # The remaining duplicates share a folder, like a.nii and a.nii.gz.
    for index in duplicates:
        numbered = (f"{short[index]}-{number}" for number in count(1))
        longer[index] = next(other for other in numbered if not seen[other.casefold()])
        seen[longer[index].casefold()] = 1
    return longer
