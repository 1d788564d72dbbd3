"""Writes predicted masks to the output folder, in the chosen format and on the original grid."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from medloom.core.console import note
from medloom.core.errors import UserError, did_you_mean, listing
from medloom.data.cases import Case, Problem, unique_names
from medloom.data.labels import Labels, to_label_values
from medloom.data.reading import LoadedCase
from medloom.inference.background import WriteQueue
from medloom.io.files import UnusableFile, pretty_path
from medloom.io.formats.dicom.derived import DerivedWriter
from medloom.io.formats.dicom.segmentation import SegmentationWriter
from medloom.io.formats.dicom.structure_set import StructureSetWriter
from medloom.io.formats.images import write_png
from medloom.io.formats.nifti import write_nifti
from medloom.io.mask_folder import MaskFolder
from medloom.io.predictions import Manifest, digest_of
from medloom.io.volume import Array, Grid

DICOM_WRITERS: dict[str, type[DerivedWriter]] = {
    "dicom-seg": SegmentationWriter,
    "rtstruct": StructureSetWriter,
}
FORMATS = ("nifti", *DICOM_WRITERS)
Sizes = dict[str, float]
"""The size of each label: in mL, or for a 2D image in pixels."""


class SavedMask(NamedTuple):
    classes: Array
    sizes: Sizes
    confidence: float


def suffix_for(format: str, is_single_slice: bool, probabilities: bool) -> str:
    if format not in FORMATS:
        raise UserError(f"there is no format {format}. {did_you_mean(format, FORMATS)}")
    if format == "rtstruct" and (is_single_slice or probabilities):
        content = "the masks of a 2D model" if is_single_slice else "--probabilities"
        raise UserError(f"an RTSTRUCT cannot hold {content}. Use --format dicom-seg.")
    return ".dcm" if format in DICOM_WRITERS else ".png" if is_single_slice else ".nii.gz"


def check_source(case: Case, format: str) -> None:
    if (writer := DICOM_WRITERS.get(format)) and not case.series_of(case.images[0]):
        raise UnusableFile(
            case.images[0],
            f"is not DICOM, so {writer.kind} could not refer to it. Give its series, or leave "
            "--format out.",
        )
    series = case.series_of(case.images[0])
    if format == "dicom-seg" and series and series.uneven_indices:
        raise UnusableFile(
            series.place,
            "has unevenly spaced slices, so its mask lies on a resampled grid, whose slices a "
            "DICOM SEG could not refer to. Use --format rtstruct or nifti.",
        )


def manifest_key(case: Case) -> str:
    # Two lines of a SAT file may list the same scan with different labels.
    labels = case.source.data_set and [*(case.source.labels or {}).values()]
    return digest_of(case.scan_key, labels)


def class_sizes(classes: Array, count: int, grid: Grid) -> list[float]:
    """Returns the size of each class, starting with the background."""
    # This goes plane by plane, because bincount copies its input as 64-bit integers.
    voxels = np.sum([np.bincount(plane.ravel(), minlength=count + 1) for plane in classes], axis=0)
    return (voxels if grid.is_single_slice else voxels * grid.voxel_ml).tolist()


def case_names(cases: Sequence[Case], manifest: Manifest) -> list[str]:
    """A scan keeps the name that an earlier call gave it, and no other scan gets that name."""
    earlier = {scan: entry.name for scan, entry in manifest.entries.items()}
    new = [case for case in cases if manifest_key(case) not in earlier]
    names = dict(zip(map(manifest_key, new), unique_names(new, earlier.values()), strict=True))
    if renamed_cases := [
        f"{pretty_path(case.place)} as {names[manifest_key(case)]}"
        for case, usual in zip(new, unique_names(new), strict=True)
        if names[manifest_key(case)] != usual
    ]:
        note(f"Other scans' masks already have these names, so writing\n{listing(renamed_cases)}")
    names |= earlier
    return [names[manifest_key(case)] for case in cases]


@dataclass
class MaskFiles:
    """Writes the files of one case, whose name is its name in the folder."""

    folder: MaskFolder
    case: Case
    loaded: LoadedCase
    problems: list[Problem]
    format: str
    colours: Mapping[str, str]
    queue: WriteQueue
    writes: list[Future[None]] = field(default_factory=list)

    def label_map(self, classes: Array, labels: Labels) -> None:
        # Segments are numbered 1, 2, ... whatever the labels' values are.
        values = classes if self.folder.suffix == ".dcm" else to_label_values(classes, labels)
        self._write(self.folder.label_map(self.case.name), values, [*labels.values()])

    def separate(self, label: str, mask: Array) -> None:
        self._write(self.folder.separate(self.case.name, label), mask.view(np.uint8), [label])

    def probability(self, label: str, values: Array) -> None:
        self._write(self.folder.probability(self.case.name, label), values, [label])

    def _write(self, name: str, reoriented: Array, labels: Sequence[str]) -> None:
        self.writes.append(self.queue.put(partial(self._write_now, name, reoriented, labels)))

    def _write_now(self, name: str, reoriented: Array, labels: Sequence[str]) -> None:
        stored = self.loaded.in_original_orientation(reoriented)
        with self.folder.files.writing(name) as path:
            if self.folder.suffix == ".dcm":
                self._dicom.write(path, stored, labels)
            elif self.folder.suffix == ".png":
                write_png(path, stored[..., 0].T)
            else:
                write_nifti(path, stored, self.loaded.scans[0].header)

    @cached_property
    def _dicom(self) -> DerivedWriter:
        series = self.case.series_of(self.case.images[0])
        assert series
        writer = DICOM_WRITERS[self.format](series, self.colours)
        if writer.made_up:
            message = (
                f"has no {', '.join(sorted(writer.made_up))}. Its segmentation is aligned with "
                "it, but has new ones, so a viewer may not link the two."
            )
            self.problems.append(Problem(series.path, "warning", message))
        return writer
