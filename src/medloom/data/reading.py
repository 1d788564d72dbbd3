"""Loads the channels and the mask of one case, checks that they align, and reorients them."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from medloom.core.errors import counted
from medloom.core.memory import NotEnoughMemory, claim_memory, is_out_of_memory
from medloom.data.cases import UNKNOWN, Case, Problem
from medloom.data.channel_grids import on_first_grid
from medloom.data.chunks import in_c_order
from medloom.data.masks import Overlaps, read_labels, values_of
from medloom.data.units import hounsfield_warnings
from medloom.io.files import UnusableFile
from medloom.io.formats.dicom.display import Display
from medloom.io.formats.dicom.pixels import read_series
from medloom.io.formats.dicom.values import Intensities
from medloom.io.formats.images import read_2d_image
from medloom.io.formats.nifti import Scan
from medloom.io.model_folder import COLOUR, GREY
from medloom.io.scans import read_scan, single_slice_scan
from medloom.io.volume import RAS, Array, Grid, Volume

AIR_HU = -800
LOWEST_HU, HIGHEST_HU = -1024, 3071
BIT_DEPTHS = (8, 10, 12, 14, 16, 24, 32)
GREY_WEIGHTS = (0.2989, 0.587, 0.114)


@dataclass(frozen=True)
class LoadedCase:
    scans: Sequence[Scan]
    """The image files as they are stored."""
    image: Volume
    """All channels, reoriented, with NaN and infinity replaced."""
    modalities: tuple[str, ...]
    mask: Array | None
    """The (X, Y, Z) label map on the image's grid, with the source's label values."""
    warnings: Sequence[Problem]
    overlaps: Overlaps

    def region(self, *labels: int) -> Array:
        """Returns the binary mask of the union of these labels."""
        assert self.mask is not None
        return np.isin(self.mask, values_of(labels, self.overlaps))

    def digest(self) -> str:
        """Returns a hash that does not depend on the file name, compression or axis order."""
        return array_digest(self.image.voxels)

    def with_slices_along(self, axis: int | None, orientation: str) -> "LoadedCase":
        """Moves the slice axis of a thick-slice scan and its mask to `axis`, if one is given."""
        if axis is None:
            return self
        image, mask = self.image.with_slices_along(axis, orientation), self.mask
        if mask is not None:
            mask = Volume(mask[None], self.image.affine).reoriented_like(image.affine).voxels[0]
        return replace(self, image=image, mask=mask)

    def in_original_orientation(self, reoriented: Array) -> Array:
        """Converts a reoriented (X, Y, Z) array back to the axis order of the first image file."""
        volume = Volume(reoriented[None], self.image.affine)
        return volume.reoriented_like(self.scans[0].volume.affine).voxels[0]


@dataclass(frozen=True)
class LoadedImage:
    pixels: Array
    """(H, W, 1 or 3) finite values. An RGB image with identical channels is stored as grey."""
    warnings: tuple[str, ...]
    spacing_mm: tuple[float, float] | None = None
    hounsfield: tuple[float, float] | None = None
    """The minimum and maximum of a CT slice in HU. Its `pixels` are offset so that air is 0."""
    display: Display | None = None
    """How a DICOM image is to be shown, if `pixels` do not show it so yet."""

    def displayed(self, rows: int = 1, columns: int = 1) -> "LoadedImage":
        """Returns the image as a viewer shows it, at these strides."""
        if not self.display:
            return replace(self, pixels=self.pixels[::rows, ::columns])
        return replace(self, pixels=self.display.pixels(rows, columns), display=None)

    @property
    def is_deep(self) -> bool:
        """Whether the pixels are anything other than 8-bit unsigned integers."""
        return self.pixels.dtype != np.uint8

    @property
    def full_scale(self) -> int | None:
        """The largest value of the smallest bit depth that holds the image.

        It is None for 8-bit and floating-point images, and for images with negative values.
        """
        if not self.is_deep or self.pixels.dtype.kind == "f" or self.pixels.min() < 0:
            return None
        highest = int(self.pixels.max())
        return next((2**bits - 1 for bits in BIT_DEPTHS if highest < 2**bits), None)

    def value_range(self, white: int) -> tuple[float, float]:
        """Returns the black and white levels.

        `white` is the model's white level. It is raised for an image of a higher bit depth, so that
        nothing is clipped.
        """
        if not self.is_deep:
            return 0, 255
        if self.full_scale:
            return 0, max(white, self.full_scale)
        low, high = float(self.pixels.min()), float(self.pixels.max())
        return (0, 1) if low >= 0 and high <= 1 else (low, high if high > low else low + 1)


def array_digest(values: Array) -> str:
    digest = hashlib.sha256(str(values.shape).encode())
    for slab in [values] if values.flags.c_contiguous else in_c_order(values):
        digest.update(slab.data)
    return digest.hexdigest()[:20]


@contextmanager
def blaming_memory_on(case: Case) -> Iterator[None]:
    """Turns a failed allocation into a problem of this case, so that the other cases continue."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        detail = f": {error}" if isinstance(error, NotEnoughMemory) else ""
        memory, remedy = "memory", "give the command more memory"
        if re.search("CUDA|MPS", str(error)):
            memory, remedy = "GPU's memory", "use --device cpu"
        raise UnusableFile(
            case.place,
            f"is too large for the {memory}{detail}. Crop or downsample it, or {remedy}.",
        ) from None


def load_case(case: Case) -> LoadedCase:
    with blaming_memory_on(case):
        if case.dimensions == 2:
            return image_as_volume(case, load_image(case.images[0], case.dicom_intensities))
        per_file = len(case.modalities) if len(case.images) == 1 else 1
        scans = [
            read_series(series, case.dicom_intensities)
            if (series := case.series_of(path))
            else read_scan(path, per_file)
            for path in case.images
        ]
        return assemble_case(case, scans)


def load_mask(case: Case, stored_grid: Grid) -> LoadedCase:
    """Loads a volume's mask alone, given the grid of its first file. The image is left blank."""
    blank = stored_grid.blank()
    mask, overlaps = read_labels(case, blank, [])
    image = blank.reoriented(case.orientation)
    return LoadedCase([Scan(blank, None, ())], image, case.modalities, mask, (), overlaps)


def image_as_volume(case: Case, image: LoadedImage) -> LoadedCase:
    """Loads a 2D image as a single-slice volume, in grey or RGB if the case asks for either."""
    stored = GREY if image.pixels.shape[2] == 1 else COLOUR
    modalities = case.modalities if case.modalities in (GREY, COLOUR) else stored
    scan = single_slice_scan(in_channels(image.pixels, len(modalities)))
    return assemble_case(replace(case, modalities=modalities, orientation=RAS), [scan])


def assemble_case(case: Case, scans: Sequence[Scan]) -> LoadedCase:
    warnings: list[Problem] = []
    channels, first = list[Array](), scans[0].volume
    for path, scan in zip(case.images, scans, strict=True):
        warnings += (Problem(path, "warning", message) for message in scan.warnings)
        finite = Volume(_replace_non_finite(scan.volume.voxels, path, warnings), scan.volume.affine)
        if channels:
            scan = replace(scan, volume=finite)
            channels.append(on_first_grid(case, path, scan, scans[0], warnings))
        else:
            channels.append(finite.reoriented(case.orientation).voxels)
    if len(channels) > 1:
        claim_memory(sum(channel.nbytes for channel in channels))
    voxels = channels[0] if len(channels) == 1 else np.concatenate(channels)
    if len(voxels) != len(case.modalities):
        raise UnusableFile(
            case.images[0],
            f"has {counted(len(voxels), 'channel')}, but {len(case.modalities)} are needed. "
            "Give a file for each: NAME_0000.nii.gz, NAME_0001.nii.gz, ...",
        )
    modalities = tuple(
        infer_modality(values) if modality == UNKNOWN else modality
        for modality, values in zip(case.modalities, voxels, strict=True)
    )
    warnings += hounsfield_warnings(voxels, case.modalities, case.images)
    try:
        mask, overlaps = read_labels(case, first, warnings)
    except UnusableFile:
        _refuse_mask_of_later_channel(case, scans)
        raise
    image = Volume(voxels, first.reoriented(case.orientation).affine)
    return LoadedCase(scans, image, modalities, mask, warnings, overlaps)


def _refuse_mask_of_later_channel(case: Case, scans: Sequence[Scan]) -> None:
    for path, scan in zip(case.images[1:], scans[1:], strict=False):
        try:
            read_labels(case, scan.volume, [])
        except UnusableFile:
            continue
        raise UnusableFile(
            case.mask or path,
            f"lies on the grid of {path.name}, but masks must lie on that of the first channel, "
            f"{case.images[0].name}. Put {path.name} first, with a table's column order or a "
            "pattern's {channel:a|b}.",
        ) from None


def infer_modality(values: Array) -> str:
    """Tells CT from MR: only CT has values far below 0, from the air in or around the patient."""
    return "ct" if np.mean(values[::2, ::2, ::2] < AIR_HU) > 0.001 else "mr"


def _replace_non_finite(voxels: Array, path: Path, warnings: list[Problem]) -> Array:
    if np.isfinite([voxels.min(), voxels.max()]).all():
        return voxels
    claim_memory(2 * voxels.nbytes)
    finite = np.isfinite(voxels)
    if not finite.any():
        raise UnusableFile(path, "holds no finite value, only NaN or infinity. Export it again.")
    count = counted(int(finite.size - finite.sum()), "voxel")
    message = f"has {count} of NaN or infinity, read as the scan's lowest value."
    warnings.append(Problem(path, "warning", message))
    return np.where(finite, voxels, voxels[finite].min())


def is_nearly_black(full_scale: int | None, white: int) -> bool:
    return full_scale is not None and 8 * full_scale < white


def load_image(path: Path, intensities: Intensities = "standard") -> LoadedImage:
    return load_undisplayed(path, intensities).displayed()


def load_undisplayed(path: Path, intensities: Intensities) -> LoadedImage:
    """Leaves a DICOM image in its rescaled values, which identify it whatever its window is."""
    image = read_2d_image(path, intensities)
    if display := image.display:
        return LoadedImage(image.pixels, display.warnings, image.spacing_mm, display=display)
    if not image.is_ct:
        return replace(checked_image(image.pixels, path), spacing_mm=image.spacing_mm)
    # All CT slices share one 12-bit scale that starts at air, whatever their rescale intercept.
    counts = (np.rint(image.pixels).clip(LOWEST_HU, HIGHEST_HU) - LOWEST_HU).astype(np.uint16)
    hounsfield = float(image.pixels.min()), float(image.pixels.max())
    return LoadedImage(counts, (), image.spacing_mm, hounsfield)


def in_channels(values: Sequence[float] | Array, channels: int) -> Array:
    """Converts the last axis from RGB to grey, or from grey to RGB."""
    array = np.asarray(values)
    if array.shape[-1] > channels:
        return (array @ np.array(GREY_WEIGHTS, np.float32))[..., None]
    return np.broadcast_to(array, (*array.shape[:-1], channels))


def checked_image(pixels: Array, path: Path) -> LoadedImage:
    warnings = []
    if pixels.dtype.kind == "f" and not (finite := np.isfinite(pixels)).all():
        if not finite.any():
            raise UnusableFile(path, "holds only NaN or infinity. Export it again.")
        pixels = np.where(finite, pixels, pixels[finite].min())
        warnings.append("has pixels of NaN or infinity, read as the image's lowest value.")
    if all(np.array_equal(pixels[..., 0], other) for other in np.moveaxis(pixels, 2, 0)[1:]):
        pixels = pixels[..., :1]
    image = LoadedImage(pixels, tuple(warnings))
    if image.is_deep and not image.full_scale and image.value_range(0) != (0, 1):
        message = "has an unknown value range; its minimum is read as black, its maximum as white."
        return LoadedImage(pixels, (*warnings, message))
    return image
