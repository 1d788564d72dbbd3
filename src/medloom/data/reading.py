"""Reading one case: its channels and its mask, checked against each other and set upright."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from medloom.core.errors import counted
from medloom.data.cases import UNKNOWN, Case, Problem
from medloom.data.grids import on_grid_of
from medloom.data.masks import read_labels
from medloom.data.overlaps import Overlaps, values_of
from medloom.io.files import UnusableFile
from medloom.io.formats.images import read_2d_image
from medloom.io.formats.nifti import Scan
from medloom.io.model_folder import COLOUR, GREY
from medloom.io.scans import read_scan, single_slice_scan
from medloom.io.volume import RAS, Array, Volume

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

    def in_original_orientation(self, reoriented: Array) -> Array:
        """(X, Y, Z) values on the upright grid, in the voxel order of the first image file."""
        return (
            Volume(reoriented[None], self.image.affine)
            .reoriented_like(self.scans[0].volume.affine)
            .voxels[0]
        )


@dataclass(frozen=True)
class LoadedImage:
    pixels: Array
    """(H, W, 1 or 3), finite. Colour whose channels are all alike is grey."""
    doubts: tuple[str, ...]
    spacing_mm: tuple[float, float] | None = None
    hounsfield: tuple[float, float] | None = None
    """The lowest and highest value of a slice of CT, whose pixels count from air."""

    @property
    def is_deep(self) -> bool:
        return self.pixels.dtype != np.uint8

    @property
    def full_scale(self) -> int | None:
        """Of a deep image of counts: the top of the least bit depth that holds its values."""
        if not self.is_deep or self.pixels.dtype.kind == "f" or self.pixels.min() < 0:
            return None
        highest = int(self.pixels.max())
        return next((2**bits - 1 for bits in BIT_DEPTHS if highest < 2**bits), None)

    def value_range(self, white: int) -> tuple[float, float]:
        """Black and white. `white` is a model's, and never clips an image that is deeper."""
        if not self.is_deep:
            return 0, 255
        if self.full_scale:
            return 0, max(white, self.full_scale)
        low, high = float(self.pixels.min()), float(self.pixels.max())
        return (0, 1) if low >= 0 and high <= 1 else (low, high if high > low else low + 1)


def array_digest(values: Array) -> str:
    digest = hashlib.sha256(str(values.shape).encode())
    digest.update(np.ascontiguousarray(values).data)
    return digest.hexdigest()[:20]


def load_case(case: Case) -> LoadedCase:
    if case.dimensions == 2:
        return image_as_volume(case, load_image(case.images[0]))
    in_one_file = len(case.modalities) if len(case.images) == 1 else 1
    return assemble(case, [read_scan(own, in_one_file, case.series_of(own)) for own in case.images])


def image_as_volume(case: Case, image: LoadedImage) -> LoadedCase:
    """One slice, in grey or in colour as the case's modalities ask, or else as it is."""
    own = GREY if image.pixels.shape[2] == 1 else COLOUR
    kind = case.modalities if case.modalities in (GREY, COLOUR) else own
    scan = single_slice_scan(in_channels(image.pixels, len(kind)))
    return assemble(replace(case, modalities=kind, orientation=RAS), [scan])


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
    image = Volume(voxels, first.reoriented(case.orientation).affine)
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


BIT_DEPTHS = (8, 10, 12, 14, 16, 24, 32)
GREY_WEIGHTS = (0.2989, 0.587, 0.114)
LOWEST_HU, HIGHEST_HU = -1024, 3071


def is_nearly_black(full_scale: int | None, white: int) -> bool:
    return full_scale is not None and 8 * full_scale < white


def load_image(path: Path) -> LoadedImage:
    picture = read_2d_image(path)
    if not picture.is_ct:
        return replace(checked_image(picture.pixels, path), spacing_mm=picture.spacing_mm)
    # One scale for all slices of CT, whatever their intercept: 12 bits, from air up.
    counts = (np.rint(picture.pixels).clip(LOWEST_HU, HIGHEST_HU) - LOWEST_HU).astype(np.uint16)
    hounsfield = float(picture.pixels.min()), float(picture.pixels.max())
    return LoadedImage(counts, (), picture.spacing_mm, hounsfield)


def in_channels(values: Sequence[float] | Array, channels: int) -> Array:
    """Along the last axis, colour as grey or grey as colour."""
    array = np.asarray(values)
    if array.shape[-1] > channels:
        return (array @ np.array(GREY_WEIGHTS, np.float32))[..., None]
    return np.broadcast_to(array, (*array.shape[:-1], channels))


def checked_image(pixels: Array, path: Path) -> LoadedImage:
    doubts = []
    if pixels.dtype.kind == "f" and not (finite := np.isfinite(pixels)).all():
        if not finite.any():
            raise UnusableFile(path, "holds only NaN or infinity. Export it again.")
        pixels = np.where(finite, pixels, pixels[finite].min())
        doubts.append("has pixels of NaN or infinity, read as the image's lowest value.")
    if all(np.array_equal(pixels[..., 0], other) for other in np.moveaxis(pixels, 2, 0)[1:]):
        pixels = pixels[..., :1]
    image = LoadedImage(pixels, tuple(doubts))
    if image.is_deep and not image.full_scale and image.value_range(0) != (0, 1):
        doubt = "has values of no known range; its lowest is read as black, its highest as white."
        return LoadedImage(pixels, (*doubts, doubt))
    return image
