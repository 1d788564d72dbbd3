"""Reading one case: its channels and its mask, checked against each other and set upright."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from medloom.core.errors import counted
from medloom.data.cases import UNKNOWN, Case, Problem, Source
from medloom.data.labels import IGNORED, MAX_VALUE
from medloom.data.overlaps import Overlaps, combined, values_of
from medloom.io.converted import is_converted, read_converted, read_piece
from medloom.io.files import UnusableFile
from medloom.io.nifti import Scan, read_nifti
from medloom.io.volume import Array, Grid, Volume

OFF_GRID_VOXELS = 0.25
"""Tools round affines differently; beyond this share of a voxel, two files do not lie together."""

AIR_HU = -800


@dataclass(frozen=True)
class LoadedCase:
    scans: Sequence[Scan]
    """The image files as they are stored."""
    image: Volume
    """All channels, upright and finite."""
    modalities: tuple[str, ...]
    mask: Array | None
    """(X, Y, Z) on the image's grid, in the source's values."""
    warnings: Sequence[Problem]
    overlaps: Overlaps

    def region(self, *labels: int) -> Array:
        """Where any of these labels is."""
        assert self.mask is not None
        return np.isin(self.mask, values_of(labels, self.overlaps))

    def digest(self) -> str:
        """The same for one scan under any name, compression or axis order."""
        return array_digest(self.image.voxels)

    def as_stored(self, upright: Array) -> Array:
        """(X, Y, Z) values on the upright grid, in the voxel order of the first image file."""
        return (
            Volume(upright[None], self.image.affine)
            .turned_like(self.scans[0].volume.affine)
            .voxels[0]
        )


def array_digest(values: Array) -> str:
    digest = hashlib.sha256(str(values.shape).encode())
    digest.update(np.ascontiguousarray(values).data)
    return digest.hexdigest()[:20]


def load_case(case: Case) -> LoadedCase:
    if is_converted(case.images[0]):
        return assemble(case, [read_converted(case.images[0])])
    in_one_file = len(case.modalities) if len(case.images) == 1 else 1
    return assemble(case, [read_nifti(path, in_one_file) for path in case.images])


def assemble(case: Case, scans: Sequence[Scan]) -> LoadedCase:
    warnings: list[Problem] = []
    channels, first = [], scans[0].volume
    for path, scan in zip(case.images, scans, strict=True):
        warnings += (Problem(path, "warning", doubt) for doubt in scan.warnings)
        voxels = on_grid_of(first, scan.volume, path, case.orientation)
        channels.append(_finite(voxels, path, warnings))
    voxels = channels[0] if len(channels) == 1 else np.concatenate(channels)
    if len(voxels) != len(case.modalities):
        raise UnusableFile(
            case.images[0],
            f"has {counted(len(voxels), 'channel')}, but {len(case.modalities)} are needed. "
            "Give a file for each: NAME_0000.nii.gz, NAME_0001.nii.gz, ...",
        )
    modalities = tuple(
        modality_by_values(values) if named == UNKNOWN else named
        for named, values in zip(case.modalities, voxels, strict=True)
    )
    mask, overlaps = _read_labels(case, first, warnings)
    image = Volume(voxels, first.upright(case.orientation).affine)
    return LoadedCase(scans, image, modalities, mask, warnings, overlaps)


def _read_labels(
    case: Case, image: Volume, warnings: list[Problem]
) -> tuple[Array | None, Overlaps]:
    source, path = case.source, case.mask
    if path is None:
        return None, {}
    labels, shape = source.labels or {}, image.upright(case.orientation).grid.shape
    if case.pieces is not None:
        pieces = ((own.label, *read_piece(own.path, own.start, shape)) for own in case.pieces)
        return combined(pieces, shape, labels, path)
    channels = len(labels) if source.data_set else 1
    stored = on_grid_of(image, read_nifti(path, channels).volume, path, case.orientation)
    if len(stored) > 1:
        each = zip(labels, stored, strict=True)
        return combined(((label, (), own > 0.5) for label, own in each), shape, labels, path)
    if source.regions is None:
        return _label_map(stored[0], path, source, warnings), {}
    named = {value: str(value) for values in source.regions.values() for value in values}
    plain = _label_map(stored[0], path, replace(source, labels=named), warnings)
    regions = ((label, (), np.isin(plain, values)) for label, values in source.regions.items())
    mask, overlaps = combined(regions, shape, labels, path)
    mask[plain == IGNORED] = IGNORED
    return mask, overlaps


def modality_by_values(values: Array) -> str:
    """Only CT has air, far below 0, around or inside the patient."""
    return "ct" if np.mean(values[::2, ::2, ::2] < AIR_HU) > 0.001 else "mr"


def on_grid_of(image: Volume, other: Volume, path: Path, orientation: str) -> Array:
    """The upright voxels of `other`, which must be the image's voxels in any axis order."""
    turned = other if other is image else other.turned_like(image.affine)
    if turned.grid.shape != image.grid.shape:
        fault = f"is {_size(turned.grid)} voxels, but its scan is {_size(image.grid)}"
    elif (apart := turned.grid.distance_mm(image.grid)) > OFF_GRID_VOXELS * min(
        image.grid.spacing_mm
    ):
        fault = f"lies {apart:.{0 if apart > 10 else 2}f} mm off its scan"
    else:
        return Volume(turned.voxels, image.affine).upright(orientation).voxels
    raise UnusableFile(path, f"{fault}. Export it again on the scan's grid.")


def _size(grid: Grid) -> str:
    return "x".join(map(str, grid.shape))


def _finite(voxels: Array, path: Path, warnings: list[Problem]) -> Array:
    finite = np.isfinite(voxels)
    if finite.all():
        return voxels
    if not finite.any():
        raise UnusableFile(path, "holds no finite value, only NaN or infinity. Export it again.")
    count = counted(int(finite.size - finite.sum()), "voxel")
    message = f"has {count} of NaN or infinity, read as the scan's lowest value."
    warnings.append(Problem(path, "warning", message))
    return np.where(finite, voxels, voxels[finite].min())


def read_mask(path: Path, image: Volume, source: Source, orientation: str) -> Array:
    """A label map on the grid of `image`, which is as stored."""
    stored = on_grid_of(image, read_nifti(path).volume, path, orientation)
    return _label_map(stored[0], path, source, [])


def _label_map(stored: Array, path: Path, source: Source, warnings: list[Problem]) -> Array:
    """As int16, with the source's ignore label as `IGNORED`."""
    whole = np.rint(stored)
    valid = (abs(stored - whole) < 0.01) & (whole >= 0) & (whole <= MAX_VALUE)
    if not valid.all():
        raise UnusableFile(
            path,
            f"holds the value {stored[~valid][0]:.4g}, but labels are whole numbers from 0 to "
            f"{MAX_VALUE}. Export it again, with nearest-neighbour resampling.",
        )
    mask = whole.astype(np.int16)
    if source.ignore is not None:
        mask[mask == source.ignore] = IGNORED
    if source.labels is None:
        return mask
    present = values_in(mask)
    undeclared = [value for value in present if value not in source.labels]
    if present == undeclared == [255] and len(source.labels) == 1:
        [(value, name)] = source.labels.items()
        warnings.append(Problem(path, "warning", f"holds 0 and 255; 255 is read as {name!r}."))
        mask[mask == 255] = value
    elif undeclared:
        raise UnusableFile(
            path, f"holds the value {undeclared[0]}, which no label has. Declare it, or remove it."
        )
    return mask


def values_in(mask: Array) -> list[int]:
    return np.flatnonzero(np.bincount(mask[mask > 0])).tolist()
