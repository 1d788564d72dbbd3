"""What one file's header says: whose image it is, and where each of its frames lies."""

from dataclasses import dataclass
from pathlib import Path
from sys import intern
from typing import Any, NamedTuple

import numpy as np

from medloom.io.files import UnusableFile, damaged
from medloom.io.formats.dicom.files import frame_count, group_of, number, opened, text
from medloom.io.volume import check_voxels

PROJECTIONS = ("CR", "DX", "MG", "IO", "PX", "RF", "XA")
MOST_FRAMES = 200_000
_DEFLATED = "1.2.840.10008.1.2.1.99"
_VARIANTS = (
    ("MREchoSequence", "EffectiveEchoTime"),
    ("", "EchoNumbers"),
    ("", "EchoTime"),
    ("MRDiffusionSequence", "DiffusionBValue"),
    ("FrameContentSequence", "TemporalPositionIndex"),
    ("", "TemporalPositionIdentifier"),
    ("MRImageFrameTypeSequence", "FrameType"),
    ("", "ImageType"),
    ("", "AcquisitionNumber"),
    ("", "TriggerTime"),
)
"""What may tell apart images at one position, each with the functional group that holds it."""


class Plane(NamedTuple):
    """In the patient's LPS millimetres (C.7.6.2)."""

    position: tuple[float, ...]
    """Of the first pixel's centre."""
    steps: tuple[float, ...]
    """To the next pixel in a row, then to the next row: six numbers."""


@dataclass(frozen=True, slots=True)
class Header:
    path: Path
    kind: str
    """`image`, `segmentation`, `contours`, `other`, or `damaged`."""
    series: tuple[str, ...] = ()
    """The UID first; then what tells series apart where an anonymiser has emptied or shared it."""
    patient: str = ""
    study: str = ""
    modality: str = ""
    description: str = ""
    """The image's type and the series' description, in upper case."""
    size: tuple[int, int] = (0, 0)
    """Columns and rows."""
    is_colour: bool = False
    planes: tuple[Plane | None, ...] = ()
    """One for each frame."""
    syntax: str = ""
    fault: UnusableFile | None = None


def read_header(path: Path) -> Header:
    """It raises nothing: a file that cannot be used has a `fault`."""
    series: tuple[str, ...] = ()
    try:
        with opened(path, pixels=False) as dataset:
            series = tuple(text(dataset, key) for key in ("SeriesInstanceUID", "SeriesNumber"))
            return _header(path, dataset, series)
    except UnusableFile as error:
        return Header(path, "damaged", series, fault=error.with_traceback(None))


def _header(path: Path, dataset: Any, series: tuple[str, ...]) -> Header:
    modality, patient = text(dataset, "Modality").upper(), text(dataset, "PatientID")
    kind = {"SEG": "segmentation", "RTSTRUCT": "contours", "RTDOSE": "other"}.get(modality)
    if kind or "BitsAllocated" not in dataset:
        stored = dataset.file_meta.get("MediaStorageSOPClassUID")
        if not kind and ("Image Storage" in stored.name if stored else not modality):
            raise damaged(path, "its header ends early")
        return Header(path, kind or "other", series, patient, modality=modality)
    if not (dataset.stopped_at_pixels or dataset.file_meta.TransferSyntaxUID == _DEFLATED):
        raise damaged(path, "it ends before its pixels")
    size, frames = (int(dataset.Columns), int(dataset.Rows)), frame_count(dataset)
    check_voxels(path, (*size, frames))
    if frames > MOST_FRAMES:
        raise UnusableFile(path, f"is too large: it claims over {MOST_FRAMES:,} frames. Divide it.")
    return Header(
        path,
        "image",
        series,
        patient,
        text(dataset, "StudyInstanceUID"),
        modality,
        " ".join(text(dataset, key) for key in ("ImageType", "SeriesDescription")).upper(),
        size,
        dataset.get("SamplesPerPixel") == 3
        or "PALETTE" in text(dataset, "PhotometricInterpretation"),
        # Tomosynthesis is the one volume among the projections' modalities.
        (None,)
        if modality in PROJECTIONS and frames == 1
        else tuple(plane_of(dataset, n) for n in range(frames)),
        intern(str(dataset.file_meta.TransferSyntaxUID)),
    )


def plane_of(dataset: Any, frame: int) -> Plane | None:
    placed, turned = (
        group_of(dataset, frame, f"Plane{own}Sequence") for own in ("Position", "Orientation")
    )
    is_own = placed is not dataset
    if not is_own and (detectors := dataset.get("DetectorInformationSequence")):  # SPECT, C.8.4.11
        placed = turned = detectors[0]
    position, cosines = placed.get("ImagePositionPatient"), turned.get("ImageOrientationPatient")
    spacing = group_of(dataset, frame, "PixelMeasuresSequence").get("PixelSpacing")
    if not (position and cosines and spacing):
        return None
    start, (across, down) = np.array(position, float), np.array(cosines, float).reshape(2, 3)
    if frame and not is_own:
        if not (step := number(dataset, "SpacingBetweenSlices", 0)):
            return None
        start += frame * step * np.cross(across, down)
    # `PixelSpacing` gives the distance between rows first.
    steps = np.concatenate([across * float(spacing[1]), down * float(spacing[0])])
    if not (np.isfinite([*start, *steps]).all() and steps[:3].any() and steps[3:].any()):
        return None
    return Plane(tuple(start.reshape(3).tolist()), tuple(steps.tolist()))


def variants_of(dataset: Any, frame: int) -> dict[str, str]:
    return {
        keyword: text(group_of(dataset, frame, group) if group else dataset, keyword)
        for group, keyword in _VARIANTS
    }
