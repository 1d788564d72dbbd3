"""What one look at a case tells."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from pydantic import ConfigDict

from medloom.data.cases import Case, Problem
from medloom.data.masks import values_in
from medloom.data.overlaps import Overlaps, labels_at
from medloom.data.reading import (
    AIR_HU,
    LoadedCase,
    array_digest,
    image_as_volume,
    load_case,
    load_image,
)
from medloom.io.model_folder import COLOUR, GREY
from medloom.io.volume import Array, Volume

MOST_PIXELS_AVERAGED = 64**2
MOST_VALUES_OF_A_MASK = 5


@dataclass(frozen=True, slots=True)
class Item:
    """One image file, in its own voxel order. A picture has no centre, and seldom a spacing."""

    path: str
    shape: tuple[int, ...]
    spacing: tuple[float, ...] | None
    intensity: tuple[float, float]
    center: tuple[float, float, float] | None


@dataclass(frozen=True, slots=True)
class PixelStats:
    is_deep: bool
    full_scale: int | None
    means: tuple[float, ...]
    """Of each channel, from 0 to 1 on the image's own scale."""
    stds: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class CaseStats:
    __pydantic_config__ = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    items: tuple[Item, ...]
    digest: str
    modalities: tuple[str, ...]
    shape: tuple[int, int, int]
    """Upright, as is the spacing. A 2D image is its width, its height and 1."""
    warnings: tuple[Problem, ...]
    spacing_mm: tuple[float, float, float] = (1.0, 1.0, 1.0)
    packed_quantiles: bytes = b""
    """`ct_quantiles` in tenths, as 32-bit integers: as floats they would be most of a case."""
    mask_digest: str | None = None
    mask_values: tuple[int, ...] = ()
    """The labels that the mask holds."""
    overlaps: Overlaps = field(default_factory=dict)
    label_sets: tuple[tuple[int, ...], ...] = ()
    """Where labels overlap: each set of them that some voxel has."""
    looks_like_mask: bool = False
    pixels: PixelStats | None = None
    """Of a 2D image."""

    @property
    def ct_quantiles(self) -> Array:
        """Evenly spread quantiles of the labelled voxels or, without a mask, of the body."""
        return np.frombuffer(self.packed_quantiles, "<i4") / 10


def case_stats(case: Case) -> CaseStats:
    return _of_image(case) if case.dimensions == 2 else _of_volume(case)


def _of_image(case: Case) -> CaseStats:
    path = case.images[0]
    image = load_image(path)
    pixels, (black, white) = image.pixels, image.value_range(0)
    height, width, channels = pixels.shape
    stride = max(1, round((width * height / MOST_PIXELS_AVERAGED) ** 0.5))
    some = np.moveaxis(pixels[::stride, ::stride], 2, 0).reshape(channels, -1)
    values = (some.astype(np.float64, order="C") - black) / (white - black)
    intensity = image.hounsfield or (float(pixels.min()), float(pixels.max()))
    facts = CaseStats(
        items=(Item(str(path), (width, height), image.spacing_mm, intensity, None),),
        digest=array_digest(pixels),
        modalities=GREY if channels == 1 else COLOUR,
        shape=(width, height, 1),
        warnings=tuple(Problem(path, "warning", doubt) for doubt in image.doubts),
        looks_like_mask=intensity[0] == 0 and _has_few_values(some),
        pixels=PixelStats(
            image.is_deep,
            image.full_scale,
            tuple(values.mean(1).tolist()),
            tuple(values.std(1).tolist()),
        ),
    )
    return _with_mask(facts, image_as_volume(case, image)) if case.mask else facts


def _of_volume(case: Case) -> CaseStats:
    loaded = load_case(case)
    items = [_item(path, scan.volume) for path, scan in zip(case.images, loaded.scans, strict=True)]
    facts = CaseStats(
        items=tuple(items),
        digest=loaded.digest(),
        modalities=loaded.modalities,
        shape=loaded.image.grid.shape,
        packed_quantiles=_packed_quantiles(loaded),
        warnings=(),
        looks_like_mask=items[0].intensity[0] == 0
        and _has_few_values(loaded.image.voxels[0, ::3, ::3]),
    )
    return _with_mask(facts, loaded)


def _with_mask(facts: CaseStats, loaded: LoadedCase) -> CaseStats:
    mask, overlaps = loaded.mask, loaded.overlaps
    values = [] if mask is None else values_in(mask)
    return replace(
        facts,
        spacing_mm=loaded.image.grid.spacing_mm,
        mask_digest=None if mask is None else array_digest(mask),
        mask_values=labels_at(values, overlaps),
        overlaps=overlaps,
        label_sets=tuple(overlaps.get(own, (own,)) for own in values if overlaps),
        warnings=(*facts.warnings, *loaded.warnings),
    )


def _has_few_values(sample: Array) -> bool:
    return len(np.unique(sample)) <= MOST_VALUES_OF_A_MASK


def _item(path: Path, volume: Volume) -> Item:
    voxels, finite = volume.voxels, np.isfinite(volume.voxels)
    low = float(voxels.min(where=finite, initial=np.inf))
    high = float(voxels.max(where=finite, initial=-np.inf))
    # Each voxel weighs its value less the lowest; in a constant scan all weigh the same.
    floor = low if high > low else low - 1
    profiles = [
        voxels.sum(axes, np.float64, where=finite) - floor * finite.sum(axes)
        for axes in ((0, 2, 3), (0, 1, 3), (0, 1, 2))
    ]
    centroid = [np.average(np.arange(len(profile)), weights=profile) for profile in profiles]
    x, y, z, _ = (volume.affine @ [*centroid, 1]).tolist()
    return Item(str(path), volume.grid.shape, volume.grid.spacing_mm, (low, high), (x, y, z))


def _packed_quantiles(loaded: LoadedCase) -> bytes:
    if "ct" not in loaded.modalities:
        return b""
    values = loaded.image.voxels[loaded.modalities.index("ct")]
    chosen = values[values > AIR_HU if loaded.mask is None else loaded.mask > 0]
    if not chosen.size:
        return b""
    sample = np.sort(chosen[:: max(1, chosen.size // 100_000)])
    quantiles = np.quantile(sample, np.arange(0.001, 1, 0.002))
    return np.rint(quantiles.clip(-1e8, 1e8) * 10).astype("<i4").tobytes()
