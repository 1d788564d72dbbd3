"""Per-case statistics: geometry, intensities, labels and digests."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from pydantic import ConfigDict

from medloom.data.cases import Case, Problem
from medloom.data.chunks import in_c_order
from medloom.data.masks import Overlaps, labels_at, values_in
from medloom.data.reading import (
    AIR_HU,
    LoadedCase,
    array_digest,
    blaming_memory_on,
    image_as_volume,
    load_case,
    load_undisplayed,
)
from medloom.data.signatures import MIN_SAMPLES, signature_of
from medloom.data.units import is_hounsfield, pet_units
from medloom.io.model_folder import COLOUR, GREY
from medloom.io.volume import Array, Grid, Volume

MAX_PIXELS_AVERAGED = 64**2
MAX_MASK_VALUES = 5
_QUANTILES = np.arange(0.001, 1, 0.002)


@dataclass(frozen=True, slots=True)
class FileStats:
    """Describes one image file in its stored axis order.

    A 2D image has no centre, and seldom a spacing.
    """

    path: str
    shape: tuple[int, ...]
    spacing: tuple[float, ...] | None
    intensity: tuple[float, float]
    center: tuple[float, float, float] | None


@dataclass(frozen=True, slots=True)
class PixelStats:
    is_deep: bool
    """Whether the pixels are stored as anything other than 8-bit unsigned integers."""
    full_scale: int | None
    means: tuple[float, ...]
    """The mean of each channel, after the image's value range is scaled to [0, 1]."""
    stds: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class CaseStats:
    __pydantic_config__ = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    items: tuple[FileStats, ...]
    digest: str
    signature: bytes
    """What `data.duplicates` compares. It is a thumbnail, so it stays out of model folders."""
    modalities: tuple[str, ...]
    shape: tuple[int, int, int]
    """The shape after reorientation, like the spacing. A 2D image has (width, height, 1)."""
    warnings: tuple[Problem, ...]
    spacing_mm: tuple[float, float, float] = (1.0, 1.0, 1.0)
    packed_quantiles: bytes = b""
    """`ct_quantiles` as float32. As text they would dominate the size."""
    mask_digest: str | None = None
    mask_values: tuple[int, ...] = ()
    """The labels that the mask holds."""
    overlaps: Overlaps = field(default_factory=dict)
    label_sets: tuple[tuple[int, ...], ...] = ()
    """If labels overlap, this lists each combination of labels that occurs at some voxel."""
    looks_like_mask: bool = False
    pixels: PixelStats | None = None
    """Only a 2D image has pixel statistics."""
    packed_affine: bytes = b""
    """The affine of a volume's first file, as float64."""
    display_digest: str = ""
    """Identifies the window of a DICOM image, which `digest` does not depend on."""
    pet_units: str = ""

    @property
    def input_digest(self) -> str:
        """Identifies what preprocessing starts from."""
        return self.digest + self.display_digest

    @property
    def stored_grid(self) -> Grid | None:
        """The grid of a volume's first file, so that its masks can be read without it."""
        if not self.packed_affine:
            return None
        x, y, z = self.items[0].shape
        return Grid((x, y, z), np.frombuffer(self.packed_affine, "<f8").reshape(4, 4))

    @property
    def ct_quantiles(self) -> Array:
        """Evenly spaced quantiles of the foreground or, without a mask, of the body.

        It has a row for each CT channel, or none if there is no foreground.
        """
        return (
            np.frombuffer(self.packed_quantiles, "<f4").reshape(-1, len(_QUANTILES)).astype(float)
        )


def case_stats(case: Case) -> CaseStats:
    with blaming_memory_on(case):
        return _image_stats(case) if case.dimensions == 2 else _volume_stats(case)


def _image_stats(case: Case) -> CaseStats:
    path = case.images[0]
    source = load_undisplayed(path, case.dicom_intensities)
    height, width, channels = source.pixels.shape
    stride = max(1, round((width * height / MAX_PIXELS_AVERAGED) ** 0.5))
    sample = np.moveaxis(source.displayed(stride, stride).pixels, 2, 0).reshape(channels, -1)
    image, display_digest = source, ""
    if display := source.display:  # the statistics need no more of it than the signature does
        image = source.displayed(*(max(1, side // MIN_SAMPLES[2]) for side in (height, width)))
        display_digest = array_digest(display.table) + str(display.padding is None)
    black, white = image.value_range(0)
    values = (sample.astype(np.float64, order="C") - black) / (white - black)
    means, stds = tuple(values.mean(1).tolist()), tuple(values.std(1).tolist())
    intensity = image.hounsfield or (float(source.pixels.min()), float(source.pixels.max()))
    stats = CaseStats(
        items=(FileStats(str(path), (width, height), image.spacing_mm, intensity, None),),
        digest=array_digest(source.pixels),
        display_digest=display_digest,
        signature=signature_of(image.pixels),
        modalities=GREY if channels == 1 else COLOUR,
        shape=(width, height, 1),
        warnings=tuple(Problem(path, "warning", message) for message in image.warnings),
        looks_like_mask=intensity[0] == 0 and _has_few_values(sample),
        pixels=PixelStats(image.is_deep, image.full_scale, means, stds),
    )
    return _with_mask(stats, image_as_volume(case, source.displayed())) if case.mask else stats


def _volume_stats(case: Case) -> CaseStats:
    loaded = load_case(case)
    items = [
        _file_stats(path, scan.volume) for path, scan in zip(case.images, loaded.scans, strict=True)
    ]
    stats = CaseStats(
        items=tuple(items),
        digest=loaded.digest(),
        signature=signature_of(loaded.image.voxels),
        modalities=loaded.modalities,
        shape=loaded.image.grid.shape,
        packed_quantiles=_packed_quantiles(loaded),
        pet_units=pet_units(loaded.scans, loaded.image.voxels, loaded.modalities),
        warnings=(),
        looks_like_mask=items[0].intensity[0] == 0
        and _has_few_values(loaded.image.voxels[0, ::3, ::3]),
        packed_affine=loaded.scans[0].volume.affine.astype("<f8").tobytes(),
    )
    return _with_mask(stats, loaded)


def _with_mask(stats: CaseStats, loaded: LoadedCase) -> CaseStats:
    mask, overlaps = loaded.mask, loaded.overlaps
    values = [] if mask is None else values_in(mask)
    return replace(
        stats,
        spacing_mm=loaded.image.grid.spacing_mm,
        mask_digest=None if mask is None else array_digest(mask),
        mask_values=labels_at(values, overlaps),
        overlaps=overlaps,
        label_sets=tuple(overlaps.get(value, (value,)) for value in values if overlaps),
        warnings=(*stats.warnings, *loaded.warnings),
    )


def _has_few_values(sample: Array) -> bool:
    return len(np.unique(sample)) <= MAX_MASK_VALUES


def _file_stats(path: Path, volume: Volume) -> FileStats:
    voxels = volume.voxels
    low, high = float(voxels.min()), float(voxels.max())
    if not np.isfinite([low, high]).all():
        finite = np.isfinite(voxels)
        low = float(voxels.min(where=finite, initial=np.inf))
        high = float(voxels.max(where=finite, initial=-np.inf))
        voxels = np.where(finite, voxels, low)
    # Voxels are weighted by their value above the minimum, or equally in a constant scan.
    floor = low if high > low else low - 1
    plane = voxels.sum((0, 3), np.float64)
    sums = plane.sum(1), plane.sum(0), voxels.sum((0, 1, 2), np.float64)
    profiles = [profile - floor * (voxels.size // len(profile)) for profile in sums]
    centroid = [np.average(np.arange(len(profile)), weights=profile) for profile in profiles]
    x, y, z, _ = (volume.affine @ [*centroid, 1]).tolist()
    return FileStats(str(path), volume.grid.shape, volume.grid.spacing_mm, (low, high), (x, y, z))


def _packed_quantiles(loaded: LoadedCase) -> bytes:
    pairs = zip(loaded.image.voxels, loaded.modalities, strict=True)
    if not (channels := [values for values, modality in pairs if modality == "ct"]):
        return b""
    values = next(filter(is_hounsfield, channels), channels[0]) if channels[1:] else channels[0]
    foreground = values > AIR_HU if loaded.mask is None else loaded.mask > 0
    if not (count := int(np.count_nonzero(foreground))):
        return b""
    # This is `values[foreground][::step]`, without a copy of the foreground.
    step, chosen, passed, found = max(1, count // 100_000), [], 0, 0
    for slab in in_c_order(foreground):
        indices = np.flatnonzero(slab)
        chosen.append(indices[-found % step :: step] + passed)
        passed, found = passed + slab.size, found + len(indices)
    voxels = np.unravel_index(np.concatenate(chosen), values.shape)
    quantiles = [np.quantile(np.sort(channel[voxels]), _QUANTILES) for channel in channels]
    return np.array(quantiles, "<f4").tobytes()
