"""Resamples, crops and normalises volumes, and caches the result for training.

The cache holds memory-mapped files, so that a training step reads only its patch.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from medloom.core.memory import claim_memory
from medloom.core.settings import Shape, Spacing, resolved
from medloom.data.cache import checksum_matches, entry_path, fill_cache, writing_with_checksum
from medloom.data.checks import CheckedCase
from medloom.data.components import Parts, PartsSummary, parts_by_label
from medloom.data.grids import bounding_box, interpolated, positions
from medloom.data.labels import Labels
from medloom.data.masks import Overlaps, values_in
from medloom.data.preprocessing.base import ScanInput
from medloom.data.preprocessing.images import at_common_size, in_unit_range
from medloom.data.preprocessing.protocols import target_spacing
from medloom.data.reading import LoadedCase, blaming_memory_on, load_case
from medloom.data.settings import IntensityWindow, PreprocessingSettings
from medloom.data.voxel_sets import VoxelSet
from medloom.io.files import UnusableFile
from medloom.io.formats.sat_arrays import is_converted
from medloom.io.volume import MAX_VOXELS, Array, Grid, Volume

CLIPPED_HU = (-500, 1000)
CLIPPED_PERCENTILES = (0.5, 99.5)
CENTRES_PER_LABEL = 2000
MASK_ARRAYS = ("mask", "centres", "sizes", "sides", "components", "foreground")


def preprocess_volume(
    image: Volume, modalities: Sequence[str], settings: PreprocessingSettings, path: Path
) -> Volume:
    """Resamples, crops and normalises a reoriented image. `path` names it in messages."""
    channels = settings.of_channels(modalities)
    intensities = [channel.intensity for channel in channels]
    spacing_mm = target_spacing(settings, modalities[0], image.grid)
    if is_converted(path):
        if any(intensity != "clipped" for intensity in intensities):
            raise UnusableFile(
                path, "is already normalised in SAT's way, which this model is not. Give the scan."
            )
        return _resampled(image, spacing_mm, path)
    windowed = any(intensity != "zscore" for intensity in intensities)
    # Zeros are cropped before resampling, which would blur them into the edge. With an intensity
    # window, cropping comes after resampling, as in the published code.
    if settings.trim and not windowed:
        image = _crop_to_foreground(image, intensities)
    if settings.white:
        image = in_unit_range(image, settings.white)
    if settings.image_pixels:
        image = at_common_size(image, resolved(settings.image_pixels))
    else:
        image = _resampled(image, spacing_mm, path)
    if settings.trim and windowed:
        image = _crop_to_foreground(image, intensities)

    # A copy in one memory order, so that sums round alike however the file was stored.
    claim_memory(2 * image.voxels.nbytes)
    voxels = np.array(image.voxels, order="C")
    for values, intensity, modality in zip(voxels, intensities, modalities, strict=True):
        if intensity == "clipped":
            bounds = CLIPPED_HU if modality == "ct" else np.percentile(values, CLIPPED_PERCENTILES)
            values.clip(*bounds, out=values)
        if isinstance(intensity, IntensityWindow):
            values.clip(intensity.low, intensity.high, out=values)
            values -= intensity.mean
            values /= intensity.std
        else:
            values -= values.mean(dtype=np.float64)
            values /= values.std() or 1
    return Volume(voxels, image.affine)


def _crop_to_foreground(image: Volume, intensities: Sequence[IntensityWindow | str]) -> Volume:
    foreground = np.zeros(image.grid.shape, bool)
    for values, intensity in zip(image.voxels, intensities, strict=True):
        floor = intensity.low if isinstance(intensity, IntensityWindow) else 0
        foreground |= values != 0 if intensity == "zscore" else values > floor
    if not foreground.any():
        return image
    box, affine = bounding_box(foreground), image.affine.copy()
    affine[:, 3] = affine @ [*(side.start for side in box), 1]
    return Volume(image.voxels[:, *box], affine)


def _resampled(image: Volume, spacing_mm: Spacing, path: Path) -> Volume:
    grid, voxels = _grid_with_spacing(image.grid, spacing_mm), image.voxels
    if math.prod(grid.shape) * len(voxels) > MAX_VOXELS:
        raise UnusableFile(
            path,
            f"would have {grid.shape} voxels at a spacing of {spacing_mm} mm, more than "
            f"{MAX_VOXELS:,}. Check the voxel size in its header, or choose a coarser spacing.",
        )
    return Volume(interpolated(voxels, positions(grid, image.grid)), grid.affine)


def resample_mask(mask: Array, grid: Grid, target: Grid) -> Array:
    nearest = [
        np.rint(coordinates).clip(0, side - 1).astype(int)
        for coordinates, side in zip(positions(target, grid), grid.shape, strict=True)
    ]
    return mask[np.ix_(*nearest)]


def _grid_with_spacing(grid: Grid, spacing_mm: Spacing) -> Grid:
    """Keeps voxel 0 in place, as MONAI does. The published models were trained that way."""
    zoom = np.divide(spacing_mm, grid.spacing_mm)
    zoom[abs(zoom - 1) < 1e-3] = 1
    x, y, z = np.rint(((np.array(grid.shape) - 1) / zoom).round(4) + 1).astype(int).tolist()
    return Grid((x, y, z), grid.affine * [*zoom, 1])


@dataclass(frozen=True)
class CachedVolume:
    checked: CheckedCase
    folder: Path
    shape: Shape
    spacing_mm: Spacing
    image_folder: Path | None = None
    """Where the image is, if `folder` holds only a mask that was added later."""

    def with_mask(self, folder: Path, labels: Labels) -> "CachedVolume":
        """Returns an unlabelled scan with the mask that `cache_mask` wrote to `folder`."""
        case, scan = self.checked.case, replace(self, folder=folder, image_folder=self.folder)
        stats = replace(self.checked.stats, mask_digest=folder.name, mask_values=(*scan.sizes(),))
        case = replace(case, source=replace(case.source, labels=labels))
        return replace(scan, checked=CheckedCase(case, stats))

    @property
    def grid(self) -> Grid:
        return Grid(self.shape, np.diag([*self.spacing_mm, 1]))

    def image(self) -> Array:
        """Returns the read-only (C, X, Y, Z) image."""
        return _mapped(self.image_folder or self.folder, "image")

    def as_input(self) -> ScanInput:
        """Its prediction stays on the preprocessed grid, where its mask lies too."""
        stats, volume = self.checked.stats, Volume(self.image(), self.grid.affine)
        mask = self.mask() if stats.mask_digest else None
        scan = LoadedCase((), volume, stats.modalities, mask, (), stats.overlaps)
        case = replace(self.checked.case, modalities=stats.modalities)
        return ScanInput(case, volume.voxels, [], volume.affine, scan)

    def mask(self) -> Array:
        """Returns the read-only (X, Y, Z) label map, with the source's label values."""
        return _mapped(self.folder, "mask")

    def draw_centre(self, labelled: bool, rng: np.random.Generator) -> Array:
        """Samples a patch centre from a uniformly chosen label, or from all non-empty voxels."""
        centres = _mapped(self.folder, "centres")
        group = rng.integers(1, len(centres)) if labelled and len(centres) > 1 else 0
        return np.array(centres[group, rng.integers(CENTRES_PER_LABEL)])

    def sizes(self) -> dict[int, int]:
        """Returns the voxel count of each value in the mask."""
        return dict(_mapped(self.folder, "sizes").tolist())

    def labelled_sides(self) -> Array:
        """Returns the shape of the bounding box of all labels, which is 0 if there are none."""
        return np.array(_mapped(self.folder, "sides"))

    def parts(self) -> dict[str, PartsSummary]:
        """Describes the connected components of each label that the mask holds, by its name."""
        rows = _mapped(self.folder, "components").tolist()
        return {self.checked.labels[label]: PartsSummary(*row) for label, *row in rows}

    def foreground_parts(self) -> PartsSummary | None:
        """Describes the connected components of all labels together, unless the mask is empty."""
        row = _mapped(self.folder, "foreground").tolist()
        return PartsSummary(*row) if row else None

    def centres(self) -> dict[int, Array]:
        """Returns (N, 3) uniformly sampled voxel indices for each value in the mask."""
        return dict(zip(self.sizes(), _mapped(self.folder, "centres")[1:], strict=True))


def cache_volumes(
    cases: Sequence[CheckedCase], settings: PreprocessingSettings
) -> list[CachedVolume]:
    folders = [_folder(case, settings) for case in cases]
    distinct = dict(zip(folders, cases, strict=True))

    def ensure(folder: Path) -> None:
        with blaming_memory_on(distinct[folder].case):
            _ensure(folder, distinct[folder], settings)

    fill_cache(ensure, [*distinct])
    cached = []
    for case, folder in zip(cases, folders, strict=True):
        _, x, y, z = _mapped(folder, "image").shape
        cached.append(CachedVolume(case, folder, (x, y, z), _spacing_of(case, settings)))
    return cached


def _spacing_of(checked: CheckedCase, settings: PreprocessingSettings) -> Spacing:
    grid = checked.grid(resolved(settings.slice_axis))
    return target_spacing(settings, checked.stats.modalities[0], grid)


def _folder(checked: CheckedCase, settings: PreprocessingSettings) -> Path:
    stats, slice_axis = checked.stats, resolved(settings.slice_axis)
    channels = [channel.tree() for channel in settings.of_channels(stats.modalities)]
    key: list[object] = [stats.input_digest, stats.mask_digest, stats.spacing_mm, settings.trim]
    key += [channels, stats.modalities, is_converted(Path(stats.items[0].path))]
    key += [settings.image_pixels, settings.white] * bool(settings.image_pixels or settings.white)
    if settings.protocols:
        key += [_spacing_of(checked, settings)]
    if slice_axis is not None:  # the header then decides the order of the axes
        key += [checked.grid(slice_axis).affine[:3, :3].round(3).tolist(), slice_axis]
    return entry_path("prepared", json.dumps(key))


def _mapped(folder: Path, name: str) -> Array:
    return np.load(folder / f"{name}.npy", mmap_mode="r")


def _ensure(folder: Path, checked: CheckedCase, settings: PreprocessingSettings) -> None:
    if _has(folder, ["image", *(MASK_ARRAYS if checked.stats.mask_digest else ["centres"])]):
        return
    case = checked.case
    loaded = load_case(case).with_slices_along(resolved(settings.slice_axis), case.orientation)
    image = preprocess_volume(loaded.image, loaded.modalities, settings, case.images[0])
    _write(folder, {"image": image.voxels})
    if loaded.mask is None:
        return _write(folder, {"centres": _sample_content(image.voxels)[None]})
    mask = resample_mask(loaded.mask, loaded.image.grid, image.grid)
    cache_mask(folder, image.voxels, mask, loaded.overlaps)


def cache_mask(folder: Path, image: Array, mask: Array, overlaps: Overlaps | None = None) -> None:
    centres = [_sample_content(image), *(_sample_voxels(mask == n) for n in values_in(mask))]
    sizes = np.column_stack(np.unique(mask[mask > 0], return_counts=True))
    box = bounding_box(mask > 0) if len(sizes) else [slice(0, 0)] * 3
    sides = np.array([side.stop - side.start for side in box])
    parts = parts_by_label(mask, overlaps or {}).items()
    components = np.array([(label, *found.summary()) for label, found in parts], int)
    foreground = np.array(Parts.of(VoxelSet.of(mask > 0)).summary() if len(sizes) else [], int)
    arrays = mask, np.stack(centres), sizes, sides, components, foreground
    _write(folder, dict(zip(MASK_ARRAYS, arrays, strict=True)))


def has_cached_mask(folder: Path) -> bool:
    return _has(folder, MASK_ARRAYS)


def _has(folder: Path, names: Sequence[str]) -> bool:
    return all(checksum_matches(folder / f"{name}.npy") for name in names)


def _write(folder: Path, arrays: dict[str, Array]) -> None:
    for name, array in arrays.items():
        with writing_with_checksum(folder / f"{name}.npy") as file:
            np.save(file, array)


def _sample_content(image: Array) -> Array:
    first = image[0]
    return _sample_voxels(first > first.min() if np.ptp(first) else np.ones_like(first, bool))


def _sample_voxels(region: Array) -> Array:
    chosen = np.random.default_rng(0).choice(np.flatnonzero(region), CENTRES_PER_LABEL)
    return np.stack(np.unravel_index(chosen, region.shape), axis=1).astype(np.int32)
