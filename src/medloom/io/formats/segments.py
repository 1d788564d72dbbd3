"""Reads files of segments: DICOM SEG (PS3.3 C.8.20), RTSTRUCT and 3D Slicer's `.seg.nrrd`.

These masks name their structures, and may cover only a part of their scan.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from medloom.io import names
from medloom.io.files import UnusableFile, damaged
from medloom.io.formats import itk
from medloom.io.formats.dicom import contours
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
        return read_header(path).kind in ("segmentation", "contours")
    with suppress(UnusableFile):  # the mask's reader will say what is wrong
        return names.has_suffix(path, names.SLICER) and bool(segment_names(path))
    return False


def segment_names(path: Path, with_undrawn: bool = False) -> list[str]:
    """An RTSTRUCT often lists structures of a template that nobody drew, which are not absent."""
    if itk.is_itk(path):
        return [*dict.fromkeys(name for name, *_ in _slicer_segments(itk.read_fields(path)))]
    with opened(path, pixels=False) as dataset:
        if contours.is_structure_set(dataset):
            return [*dict.fromkeys(contours.structure_names(dataset, with_undrawn))]
        return [*dict.fromkeys(_dicom_segments(dataset).values())]


def referenced_series(path: Path) -> set[str]:
    """Returns the UIDs of the series that a DICOM SEG or an RTSTRUCT refers to."""
    with opened(path, pixels=False) as dataset:
        references = dataset.get("ReferencedSeriesSequence") or ()
        references = contours.series_references(dataset) or references
        return {text(reference, "SeriesInstanceUID") for reference in references} - {""}


def referenced_frames(path: Path) -> set[str]:
    """Returns the UIDs of the frames of reference that a DICOM SEG or an RTSTRUCT lies in."""
    with opened(path, pixels=False) as dataset:
        holders = (dataset, *(dataset.get("ReferencedFrameOfReferenceSequence") or ()))
        return {text(holder, "FrameOfReferenceUID") for holder in holders} - {""}


def read_segments(
    path: Path, scan: Grid, warnings: list[str], acquired: Sequence[float] = ()
) -> Iterator[tuple[str, Volume]]:
    """Yields the parts of each structure by name, as boolean volumes with separate geometry.

    If the scan was resampled from unevenly spaced slices, `acquired` has their positions.
    """
    if itk.is_itk(path):
        voxels, affine, fields = itk.read_voxels(path)
        for name, layer, value in _slicer_segments(fields):
            if layer >= voxels.shape[3]:
                raise damaged(path, f"it has no layer for the segment {name}")
            inside = voxels[..., layer] == value if value else voxels[..., layer] > 0
            yield name, Volume(inside[None], affine)
        return
    with opened(path) as dataset:
        if contours.is_structure_set(dataset):
            yield from contours.read_contours(dataset, scan, path, warnings, acquired)
            return
        check_pixels(path, dataset.Columns, dataset.Rows)
        segments, frames = _dicom_segments(dataset), range(frame_count(dataset))
        is_label_map = text(dataset, "SegmentationType") == "LABELMAP"
        threshold = number(dataset, "MaximumFractionalValue", 1) / 2
        for frame, stored in zip(frames, stored_frames(dataset, frames, path), strict=True):
            if not stored.any():
                continue
            to_volume = partial(_slab, _affine(dataset, frame, scan, path), scan, acquired)
            values = stored.T[None, :, :, None]
            if is_label_map:
                present = segments.keys() & np.unique(stored).tolist()
                yield from ((segments[label], to_volume(values == label)) for label in present)
            else:
                group = functional_group(dataset, frame, "SegmentIdentificationSequence")
                yield segments[group.ReferencedSegmentNumber], to_volume(values > threshold)


def _slab(affine: Array, scan: Grid, acquired: Sequence[float], frame: Array) -> Volume:
    """Repeats a frame over the resampled slices that are nearest to the slice it was drawn on."""
    if not acquired:
        return Volume(frame, affine)
    planes, depth = np.array(acquired), np.linalg.solve(scan.affine, affine[:, 3])[2]
    plane = contours.nearest(planes, depth)
    if abs(planes[plane] - depth) > contours.MAX_OFFSET_SLICES:
        return Volume(frame, affine)
    slices = np.flatnonzero(contours.nearest(planes, np.arange(scan.shape[2])) == plane)
    first = affine.copy()
    first[:, 3] += scan.affine[:, 2] * (slices.min(initial=scan.shape[2]) - depth)
    return Volume(frame.repeat(len(slices), axis=3), first)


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
