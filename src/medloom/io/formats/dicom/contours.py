"""Reads the contours of a radiotherapy structure set (RTSTRUCT, PS3.3 C.8.8.5 and 6) as masks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from medloom.io.files import UnusableFile
from medloom.io.formats.dicom.files import text
from medloom.io.formats.polygons import fill, fill_with_boundary
from medloom.io.volume import LPS, Array, Grid, Volume

MAX_OFFSET_SLICES = 0.25
"""How far a contour may lie from a slice that it was drawn on. Exports round their coordinates."""
_SAME_PLANE_MM = 0.05
_CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")


class _Structure(NamedTuple):
    name: str
    axis: int
    """The axis of the scan that crosses the contours' planes."""
    depths: Array
    """Each contour's position along that axis, in voxels."""
    polygons: list[Array]
    """Each contour's (N, 2) vertices along the other two axes, in voxels."""


def is_structure_set(dataset: Any) -> bool:
    return text(dataset, "Modality").upper() == "RTSTRUCT"


def structure_names(dataset: Any, with_undrawn: bool = False) -> list[str]:
    """Returns the names of the structures that have a closed contour."""
    return [
        name
        for name, contours in _contours_by_structure(dataset)
        if any(map(_is_closed, contours)) or (with_undrawn and not contours)
    ]


def series_references(dataset: Any) -> list[Any]:
    return [
        series
        for frame in dataset.get("ReferencedFrameOfReferenceSequence") or ()
        for study in frame.get("RTReferencedStudySequence") or ()
        for series in study.get("RTReferencedSeriesSequence") or ()
    ]


def _contours_by_structure(dataset: Any) -> Iterator[tuple[str, list[Any]]]:
    contours: dict[int, list[Any]] = defaultdict(list)
    for item in dataset.ROIContourSequence:
        contours[int(item.ReferencedROINumber)].extend(item.get("ContourSequence") or ())
    for item in dataset.StructureSetROISequence:
        yield text(item, "ROIName") or str(item.ROINumber), contours[int(item.ROINumber)]


def _is_closed(contour: Any) -> bool:
    return text(contour, "ContourGeometricType") in _CLOSED and bool(_coordinates(contour))


def _coordinates(contour: Any) -> bytes:
    """Returns the unparsed text, as pydicom would make an object of each of millions of numbers."""
    element = contour.get_item("ContourData")
    return b"" if element is None else (element.value or b"").strip(b" \0")


def read_contours(
    dataset: Any, scan: Grid, path: Path, warnings: list[str], acquired: Sequence[float] = ()
) -> Iterator[tuple[str, Volume]]:
    """Yields the mask of each structure by name, on a box of the scan's grid.

    If the scan was resampled from unevenly spaced slices, `acquired` has their positions.
    """
    if scan.is_single_slice:
        raise UnusableFile(path, "holds contours of a volume, but its scan is a 2D image.")
    structures = [
        _in_voxels(name, closed, scan, path)
        for name, contours in _contours_by_structure(dataset)
        if (closed := [*filter(_is_closed, contours)])
    ]
    structures = _within_scan(structures, scan, path, warnings)
    for axis in sorted({structure.axis for structure in structures}):
        parallel = [structure for structure in structures if structure.axis == axis]
        depths = np.concatenate([structure.depths for structure in parallel])
        slices = np.arange(scan.shape[axis])
        planes, reach = np.array(acquired if acquired and axis == 2 else slices), np.inf
        if abs(depths - planes[nearest(planes, depths)]).max() > MAX_OFFSET_SLICES:
            planes, reach = _planes_between_slices(depths, scan.spacing_mm[axis])
            warnings.append(
                "has contours between the slices of its scan, so each slice takes the nearest "
                "ones. Check that they were drawn on this scan."
            )
        plane_of_slice = nearest(planes, slices)
        plane_of_slice[abs(planes[plane_of_slice] - slices) > reach + 1e-3] = -1
        for structure in parallel:
            plane_of_contour = nearest(planes, structure.depths)
            if part := _rasterised(structure, plane_of_contour, plane_of_slice, scan):
                yield structure.name, part


def _in_voxels(name: str, contours: Sequence[Any], scan: Grid, path: Path) -> _Structure:
    to_voxels = np.linalg.solve(scan.affine, LPS)[:3]
    in_patient = (np.array(_coordinates(c).split(b"\\"), float).reshape(-1, 3) for c in contours)
    points = [lps @ to_voxels[:, :3].T + to_voxels[:, 3] for lps in in_patient]
    extents = np.max([np.ptp(contour, axis=0) for contour in points], axis=0)
    if not np.isfinite(extents).all():
        raise ValueError(f"a contour of {name} has a coordinate that is not a number")
    axis = 2 - int(extents[::-1].argmin())
    if extents[axis] > 2 * MAX_OFFSET_SLICES:
        raise UnusableFile(
            path,
            f"has contours of {name} that are not parallel to the slices of its scan. "
            "Give the series they were drawn on, or export them again for this one.",
        )
    depths = np.array([contour[:, axis].mean() for contour in points])
    return _Structure(name, axis, depths, [np.delete(contour, axis, 1) for contour in points])


def _within_scan(
    structures: list[_Structure], scan: Grid, path: Path, warnings: list[str]
) -> list[_Structure]:
    kept, beyond = [], []
    for structure in structures:
        if not (is_inside := _is_in_scan(structure, scan)).all():
            beyond.append(structure.name)
        if polygons := [*compress(structure.polygons, is_inside)]:
            kept.append(structure._replace(depths=structure.depths[is_inside], polygons=polygons))
    if beyond and not kept:
        reason = "has all its contours outside its scan. Give the series they were drawn on."
        raise UnusableFile(path, reason)
    if beyond:
        warnings.append(f"has contours of {beyond[0]} outside its scan, which are left out.")
    return kept


def _is_in_scan(structure: _Structure, scan: Grid) -> Array:
    """Returns for each contour whether its bounding box overlaps the scan."""
    size = np.delete(scan.shape, structure.axis) - 0.5
    overlaps = [((p.max(0) > -0.5) & (p.min(0) < size)).all() for p in structure.polygons]
    depths = structure.depths
    return (depths >= -0.5) & (depths <= scan.shape[structure.axis] - 0.5) & overlaps


def _planes_between_slices(depths: Array, spacing_mm: float) -> tuple[Array, float]:
    """Returns the distinct planes of contours from another grid, and half their thickness."""
    depths = np.sort(depths)
    planes = depths[np.diff(depths, prepend=-np.inf) * spacing_mm > _SAME_PLANE_MM]
    # A step that repeats is that grid's slice spacing. Any other may be a gap between structures.
    steps = np.diff(planes)
    repeated = steps[1:][np.isclose(steps[1:], steps[:-1], rtol=0.1)]
    return planes, float(repeated.max(initial=1)) / 2


def nearest(planes: Array, depths: Array) -> Array:
    """Returns the index of each depth's nearest plane. The planes must be sorted."""
    return np.searchsorted((planes[1:] + planes[:-1]) / 2, depths)


def _rasterised(
    structure: _Structure, plane_of_contour: Array, plane_of_slice: Array, scan: Grid
) -> Volume | None:
    axis, vertices = structure.axis, np.concatenate(structure.polygons)
    slices = np.flatnonzero(np.isin(plane_of_slice, plane_of_contour))
    bounds = np.floor(vertices.min(0)), np.ceil(vertices.max(0)) + 1
    low, high = np.clip(bounds, 0, np.delete(scan.shape, axis)).astype(int)
    if not (len(slices) and (low < high).all()):
        return None
    # Tools that trace a mask with OpenCV draw through the centres of its outermost voxels.
    through_centres = abs(vertices - np.rint(vertices)).max() < 0.02
    rasterise = fill_with_boundary if through_centres else fill
    mask = np.zeros((slices[-1] + 1 - slices[0], *(high - low)), bool)
    for index in slices:
        contours = np.flatnonzero(plane_of_contour == plane_of_slice[index])
        polygons = [structure.polygons[n] - low for n in contours]
        mask[index - slices[0]] = rasterise(polygons, mask.shape[1:])
    affine = scan.affine.copy()
    affine[:, 3] = scan.affine @ [*np.insert(low, axis, slices[0]), 1]
    return Volume(np.moveaxis(mask, 0, axis)[None], affine)
