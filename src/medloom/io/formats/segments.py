"""Reads DICOM SEG (PS3.3 C.8.20) and 3D Slicer's `.seg.nrrd`.

These masks name their structures, and may cover only a part of their scan.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from medloom.io import names
from medloom.io.files import UnusableFile, damaged
from medloom.io.formats import itk
from medloom.io.formats.dicom.files import (
    frame_count,
    functional_group,
    is_dicom,
    number,
    opened,
    stored_frames,
    text,
)
from medloom.io.formats.dicom.headers import frame_plane, read_header
from medloom.io.volume import LPS, Array, Grid, Volume, check_pixels


def has_segments(path: Path) -> bool:
    if is_dicom(path):
        return read_header(path).kind == "segmentation"
    with suppress(UnusableFile):  # the mask's reader will say what is wrong
        return names.has_suffix(path, names.SLICER) and bool(segment_names(path))
    return False


def segment_names(path: Path) -> list[str]:
    if itk.is_itk(path):
        return [*dict.fromkeys(name for name, *_ in _slicer_segments(itk.read_fields(path)))]
    with opened(path, pixels=False) as dataset:
        return [*dict.fromkeys(_dicom_segments(dataset).values())]


def referenced_series(path: Path) -> set[str]:
    """Returns the UIDs of the series that a DICOM SEG refers to."""
    with opened(path, pixels=False) as dataset:
        references = dataset.get("ReferencedSeriesSequence") or ()
        return {text(reference, "SeriesInstanceUID") for reference in references} - {""}


def read_segments(path: Path, scan: Grid) -> Iterator[tuple[str, Volume]]:
    """Yields the parts of each structure by name, as boolean volumes with separate geometry."""
    if itk.is_itk(path):
        voxels, affine, fields = itk.read_voxels(path)
        for name, layer, value in _slicer_segments(fields):
            if layer >= voxels.shape[3]:
                raise damaged(path, f"it has no layer for the segment {name}")
            inside = voxels[..., layer] == value if value else voxels[..., layer] > 0
            yield name, Volume(inside[None], affine)
        return
    with opened(path) as dataset:
        check_pixels(path, dataset.Columns, dataset.Rows)
        segments, frames = _dicom_segments(dataset), range(frame_count(dataset))
        is_label_map = text(dataset, "SegmentationType") == "LABELMAP"
        threshold = number(dataset, "MaximumFractionalValue", 1) / 2
        for frame, stored in zip(frames, stored_frames(dataset, frames, path), strict=True):
            if not stored.any():
                continue
            to_volume = partial(Volume, affine=_affine(dataset, frame, scan, path))
            values = stored.T[None, :, :, None]
            if is_label_map:
                present = segments.keys() & np.unique(stored).tolist()
                yield from ((segments[label], to_volume(values == label)) for label in present)
            else:
                group = functional_group(dataset, frame, "SegmentIdentificationSequence")
                yield segments[group.ReferencedSegmentNumber], to_volume(values > threshold)


def _affine(dataset: Any, frame: int, scan: Grid, path: Path) -> Array:
    """Returns a frame's affine: one slice, as thick as the scan's spacing along its normal."""
    plane = frame_plane(dataset, frame)
    if scan.is_single_slice and (dataset.Columns, dataset.Rows) == scan.shape[:2]:
        return scan.affine
    if plane is None:
        raise UnusableFile(path, "has no positions for its frames. Export it again.")
    affine = np.eye(4)
    affine[:3, [0, 1, 3]] = np.column_stack([plane.steps[:3], plane.steps[3:], plane.position])
    affine = LPS @ affine
    axes, normal = scan.affine[:3, :3], np.cross(affine[:3, 0], affine[:3, 1])
    affine[:3, 2] = axes[:, abs(normal @ axes / scan.spacing_mm).argmax()]
    return affine


def _dicom_segments(dataset: Any) -> dict[int, str]:
    is_label_map = text(dataset, "SegmentationType") == "LABELMAP"
    return {
        int(segment.SegmentNumber): text(segment, "SegmentLabel") or str(segment.SegmentNumber)
        for segment in dataset.SegmentSequence
        if not (is_label_map and segment.SegmentNumber == 0)
    }


def _slicer_segments(fields: dict[str, str]) -> list[tuple[str, int, int]]:
    """Returns each segment's name, layer and value. Slicer 4.10 wrote a layer each, no value."""
    segments: dict[int, dict[str, str]] = defaultdict(dict)
    for key, value in fields.items():
        match = re.fullmatch(r"Segment(\d+)_(Name|Layer|LabelValue)", key)
        if match and (match[2] == "Name" or value.isdecimal()):
            segments[int(match[1])][match[2]] = value
    return [
        (
            segment.get("Name") or str(n + 1),
            int(segment.get("Layer", 0 if "LabelValue" in segment else n)),
            int(segment.get("LabelValue", 0)),
        )
        for n, segment in sorted(segments.items())
    ]
