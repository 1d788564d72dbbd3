"""One case's masks, on their way from its upright grid into files of the chosen format."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from medloom.core.errors import UserError, did_you_mean
from medloom.data.cases import Case, Problem
from medloom.data.labels import Labels, to_label_values
from medloom.data.reading import LoadedCase
from medloom.io.files import UnusableFile
from medloom.io.formats.dicom.segmentation import SegmentationWriter
from medloom.io.formats.image_masks import write_png
from medloom.io.formats.nifti import write_nifti
from medloom.io.mask_folder import MaskFolder
from medloom.io.volume import Array

FORMATS = ("nifti", "dicom-seg")


def suffix_for(format: str, is_single_slice: bool) -> str:
    if format not in FORMATS:
        raise UserError(f"there is no format {format}. {did_you_mean(format, FORMATS)}")
    return ".dcm" if format == "dicom-seg" else ".png" if is_single_slice else ".nii.gz"


def check_source(case: Case, folder: MaskFolder) -> None:
    if folder.suffix == ".dcm" and not case.series_of(case.images[0]):
        raise UnusableFile(
            case.images[0],
            "is not DICOM, so a DICOM SEG could not refer to it. Give its series, or leave "
            "--format out.",
        )


@dataclass
class MaskFiles:
    folder: MaskFolder
    name: str
    case: Case
    loaded: LoadedCase
    problems: list[Problem]

    def label_map(self, classes: Array, labels: Labels) -> None:
        # Segments are numbered 1, 2, ... whatever the labels' values are.
        values = classes if self.folder.suffix == ".dcm" else to_label_values(classes, labels)
        self._write(self.folder.label_map(self.name), values, [*labels.values()])

    def separate(self, label: str, mask: Array) -> None:
        self._write(self.folder.separate(self.name, label), mask.view(np.uint8), [label])

    def probability(self, label: str, values: Array) -> None:
        self._write(self.folder.probability(self.name, label), values, [label])

    def _write(self, path: Path, reoriented: Array, labels: Sequence[str]) -> None:
        stored = self.loaded.in_original_orientation(reoriented)
        if self.folder.suffix == ".dcm":
            self._dicom.write(path, stored, labels)
        elif self.folder.suffix == ".png":
            write_png(path, stored[..., 0].T)
        else:
            write_nifti(path, stored, self.loaded.scans[0].header)

    @cached_property
    def _dicom(self) -> SegmentationWriter:
        series = self.case.series_of(self.case.images[0])
        assert series
        writer = SegmentationWriter(series)
        if writer.made_up:
            message = (
                f"has no {', '.join(sorted(writer.made_up))}. Its segmentation lies on it, but "
                "has new ones, so a viewer may not link the two."
            )
            self.problems.append(Problem(series.path, "warning", message))
        return writer
