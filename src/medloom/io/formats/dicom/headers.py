"""Reads a DICOM file's header: its patient and series, and the position of each frame."""

import re
from dataclasses import dataclass
from pathlib import Path
from sys import intern
from typing import Any, NamedTuple

import numpy as np

from medloom.io.files import UnusableFile, damaged
from medloom.io.formats.dicom.files import (
    decimals,
    frame_count,
    functional_group,
    number,
    opened,
    raw_text,
    text,
)
from medloom.io.volume import check_voxels

PROJECTIONS = ("CR", "DX", "MG", "IO", "PX", "RF", "XA")
MAX_FRAMES = 200_000
_DEFLATED = "1.2.840.10008.1.2.1.99"
_DECIMAL = re.compile(r"\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?")


class Plane(NamedTuple):
    """An image plane in LPS patient coordinates, in millimetres (C.7.6.2)."""

    position: tuple[float, ...]
    """The centre of the first pixel."""
    steps: tuple[float, ...]
    """Six numbers: the offset to the next pixel in a row, then the offset to the next row."""


@dataclass(frozen=True, slots=True)
class Header:
    path: Path
    kind: str
    """`image`, `segmentation`, `contours`, `other`, or `damaged`."""
    series: tuple[str, ...] = ()
    """The UID, then the series number, for when an anonymiser has emptied or reused the UID."""
    patient: str = ""
    study: str = ""
    modality: str = ""
    description: str = ""
    """The image's type and the series' description, in upper case."""
    size: tuple[int, int] = (0, 0)
    """The numbers of columns and rows."""
    is_colour: bool = False
    planes: tuple[Plane | None, ...] = ()
    """The plane of each frame."""
    syntax: str = ""
    fault: UnusableFile | None = None
    instance: int | None = None
    acquisition: tuple[str, str] = ("", "")
    """The acquisition's number and time."""
    thickness_mm: float = 0
    """It is 0 if the file does not state it."""
    frame_of_reference: str = ""

    @property
    def is_mosaic(self) -> bool:
        return is_mosaic(self.description, all(self.planes))


def is_mosaic(image_type: str, has_position: bool) -> bool:
    """Whether a frame holds many slices side by side, as Siemens and United Imaging store them."""
    return "MOSAIC'" in image_type or ("'VFRAME'" in image_type and not has_position)


def mosaic_error(path: Path) -> UnusableFile:
    problem = "is a mosaic, with many slices side by side in one image"
    return UnusableFile(path, f"{problem}. Convert its series to NIfTI first, with dcm2niix.")


def read_header(path: Path) -> Header:
    """Never raises an error: the header of an unusable file has a `fault` instead."""
    series: tuple[str, ...] = ()
    try:
        with opened(path, pixels=False) as dataset:
            series = tuple(raw_text(dataset, key) for key in ("SeriesInstanceUID", "SeriesNumber"))
            return _header(path, dataset, series)
    except UnusableFile as error:
        return Header(path, "damaged", series, fault=error.with_traceback(None))


def _header(path: Path, dataset: Any, series: tuple[str, ...]) -> Header:
    modality, patient = raw_text(dataset, "Modality").upper(), text(dataset, "PatientID")
    kind = {"SEG": "segmentation", "RTSTRUCT": "contours", "RTDOSE": "other"}.get(modality)
    if kind or "BitsAllocated" not in dataset:
        sop_class = dataset.file_meta.get("MediaStorageSOPClassUID")
        if not kind and ("Image Storage" in sop_class.name if sop_class else not modality):
            raise damaged(path, "its header ends early")
        return Header(path, kind or "other", series, patient, modality=modality)
    if not (dataset.stopped_at_pixels or dataset.file_meta.TransferSyntaxUID == _DEFLATED):
        raise damaged(path, "it ends before its pixels")
    size, frames = (int(dataset.Columns), int(dataset.Rows)), frame_count(dataset)
    check_voxels(path, (*size, frames))
    if frames > MAX_FRAMES:
        raise UnusableFile(path, f"is too large: it claims over {MAX_FRAMES:,} frames. Split it.")
    instance = raw_text(dataset, "InstanceNumber")
    measures = functional_group(dataset, 0, "PixelMeasuresSequence") if frames > 1 else dataset
    thickness = raw_text(measures, "SliceThickness")
    return Header(
        path,
        "image",
        series,
        patient,
        raw_text(dataset, "StudyInstanceUID"),
        modality,
        " ".join(text(dataset, key) for key in ("ImageType", "SeriesDescription")).upper(),
        size,
        dataset.get("SamplesPerPixel") == 3
        or "PALETTE" in raw_text(dataset, "PhotometricInterpretation"),
        # Tomosynthesis is the only volume among the projection modalities.
        (None,)
        if modality in PROJECTIONS and frames == 1
        else tuple(frame_plane(dataset, n) for n in range(frames)),
        intern(str(dataset.file_meta.TransferSyntaxUID)),
        instance=int(instance) if instance.isdecimal() else None,
        acquisition=(raw_text(dataset, "AcquisitionNumber"), raw_text(dataset, "AcquisitionTime")),
        thickness_mm=float(thickness) if _DECIMAL.fullmatch(thickness) else 0,
        frame_of_reference=intern(raw_text(dataset, "FrameOfReferenceUID")),
    )


def frame_plane(dataset: Any, frame: int) -> Plane | None:
    position_group, orientation_group = (
        functional_group(dataset, frame, f"Plane{name}Sequence")
        for name in ("Position", "Orientation")
    )
    has_group = position_group is not dataset
    if not has_group and (detectors := dataset.get("DetectorInformationSequence")):
        position_group = orientation_group = detectors[0]  # SPECT, C.8.4.11
    position, cosines = (
        decimals(position_group, "ImagePositionPatient"),
        decimals(orientation_group, "ImageOrientationPatient"),
    )
    spacing = decimals(functional_group(dataset, frame, "PixelMeasuresSequence"), "PixelSpacing")
    if not (position and cosines and spacing):
        return None
    start, (across, down) = np.array(position, float), np.array(cosines, float).reshape(2, 3)
    if frame and not has_group:
        if not (step := number(dataset, "SpacingBetweenSlices", 0)):
            return None
        start += frame * step * np.cross(across, down)
    # `PixelSpacing` gives the distance between rows first.
    steps = np.concatenate([across * float(spacing[1]), down * float(spacing[0])])
    if not (np.isfinite([*start, *steps]).all() and steps[:3].any() and steps[3:].any()):
        return None
    return Plane(tuple(start.reshape(3).tolist()), tuple(steps.tolist()))
