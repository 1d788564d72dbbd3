"""Reading one case: its channels and its mask, checked against each other and set upright."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from medloom.core.errors import counted
from medloom.data.alignment import on_grid_of
from medloom.data.cases import UNKNOWN, Case, Problem
from medloom.data.images.reading import LoadedImage, in_channels, load_image
from medloom.data.masks import read_labels
from medloom.data.overlaps import Overlaps, values_of
from medloom.io.files import UnusableFile
from medloom.io.model_folder import COLOUR, GREY
from medloom.io.nifti import Scan
from medloom.io.scans import flat_scan, read_scan
from medloom.io.volume import UPRIGHT, Array, Volume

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
    if case.dimensions == 2:
        return picture_as_volume(case, load_image(case.images[0]))
    in_one_file = len(case.modalities) if len(case.images) == 1 else 1
    return assemble(case, [read_scan(own, in_one_file, case.series_of(own)) for own in case.images])


def picture_as_volume(case: Case, image: LoadedImage) -> LoadedCase:
    """One slice, in grey or in colour as the case's modalities ask, or else as it is."""
    own = GREY if image.pixels.shape[2] == 1 else COLOUR
    kind = case.modalities if case.modalities in (GREY, COLOUR) else own
    scan = flat_scan(in_channels(image.pixels, len(kind)))
    return assemble(replace(case, modalities=kind, orientation=UPRIGHT), [scan])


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
    mask, overlaps = read_labels(case, first, warnings)
    image = Volume(voxels, first.upright(case.orientation).affine)
    return LoadedCase(scans, image, modalities, mask, warnings, overlaps)


def modality_by_values(values: Array) -> str:
    """Only CT has air, far below 0, around or inside the patient."""
    return "ct" if np.mean(values[::2, ::2, ::2] < AIR_HU) > 0.001 else "mr"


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
