"""Spacing and normalisation from the training scans, by nnU-Net's rules (Isensee et al., 2021)."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from statistics import median

import numpy as np

from medloom.core.settings import Spacing, resolved
from medloom.data.checks import CheckedCase
from medloom.data.components import Parts, parts_by_label
from medloom.data.reading import load_case, load_mask
from medloom.data.settings import (
    IntensityWindow,
    ModalitySettings,
    PreprocessingSettings,
    channel_keys,
)
from medloom.data.units import MAX_USUAL_SUV
from medloom.io.volume import IMAGE_THICKNESS_MM, Array, Grid, is_single_slice, slice_axis_of

ANISOTROPY_THRESHOLD = 3
"""A scan is anisotropic if the ratio of its spacings exceeds this."""

CT_MARGIN_HU = 50
"""A CT window reaches this far past the labelled values, so that edges keep their contrast."""

MIN_PART_VOXELS = 64
"""A budget does not coarsen the spacing so far that a typical lesion has fewer voxels."""
MAX_BOUNDARY_FRACTION = 0.25
"""A budget does not shrink a 2D image so far that a typical structure has more boundary pixels."""
MEASURED_MASKS = 16


def has_very_thick_slices(spacing_mm: Spacing) -> bool:
    return max(spacing_mm) > ANISOTROPY_THRESHOLD * median(spacing_mm)


def fit_preprocessing(
    settings: PreprocessingSettings, cases: Sequence[CheckedCase]
) -> PreprocessingSettings:
    """Returns settings for exactly the modalities of `cases`, with every `auto` resolved."""
    slice_axis = _slice_axis(cases) if settings.slice_axis == "auto" else settings.slice_axis
    fitted = {}
    for modality in sorted({name for checked in cases for name in checked.stats.modalities}):
        matching = [checked for checked in cases if modality in checked.stats.modalities]
        requested = settings.modalities.get(modality, ModalitySettings())
        spacing, intensity = settings.spacing_mm or requested.spacing_mm, requested.intensity
        if spacing == "auto":
            spacing = typical_spacing(matching, slice_axis, settings)
        if is_single_slice(matching[0].stats.spacing_mm):
            spacing = (spacing[0], spacing[1], IMAGE_THICKNESS_MM)
        if intensity == "auto":
            intensity = settings.intensity or (
                _ct_window(_ct_values(matching, 0), _has_several_ct(matching))
                if modality == "ct"
                else "zscore"
            )
        fitted[modality] = ModalitySettings(spacing_mm=spacing, intensity=intensity)
        fitted |= _further_channels(modality, fitted[modality], matching, settings)
    return settings.model_copy(update={"modalities": fitted, "slice_axis": slice_axis})


def _further_channels(
    modality: str,
    first: ModalitySettings,
    cases: Sequence[CheckedCase],
    settings: PreprocessingSettings,
) -> dict[str, ModalitySettings]:
    """Returns the settings of a modality's further channels (`ct_2`, ...), where they need any."""
    count = max(checked.stats.modalities.count(modality) for checked in cases)
    is_given = settings.modalities.get(modality, ModalitySettings()).intensity != "auto"
    has_window = modality == "ct" and isinstance(first.intensity, IntensityWindow)
    fitted = {}
    for rank, key in enumerate(channel_keys([modality] * count)[1:], start=1):
        intensity = settings.modalities.get(key, ModalitySettings()).intensity
        if intensity == "auto" and has_window and settings.window_per_channel:
            values = _ct_values(cases, rank)
            # A window that was given for CT also holds for a second phase, but not for SUV.
            is_shared = is_given and not _is_suv(values) and key not in settings.modalities
            intensity = first.intensity if is_shared else _ct_window(values, may_be_suv=True)
        if intensity != "auto":
            fitted[key] = ModalitySettings(spacing_mm=first.spacing_mm, intensity=intensity)
    return fitted


def _slice_axis(cases: Sequence[CheckedCase]) -> int | None:
    """Returns the axis that most slices are stacked along, if most scans have thick slices."""
    axes = [slice_axis_of(c.stats.spacing_mm) for c in cases if c.case.dimensions == 3]
    thick = Counter(axis for axis in axes if axis is not None)
    if 2 * thick.total() <= len(axes):
        return None
    [(axis, count)] = thick.most_common(1)
    if count < 0.9 * thick.total():
        return 2  # a narrow majority would differ between the folds of an ensemble
    # CT is not acquired obliquely, so a reformat in another plane is resampled, not reoriented.
    return None if all("ct" in checked.stats.modalities for checked in cases) else axis


def typical_spacing(
    cases: Sequence[CheckedCase], slice_axis: int | None, settings: PreprocessingSettings
) -> Spacing:
    grids = [checked.grid(slice_axis) for checked in cases]
    spacings = np.array([grid.spacing_mm for grid in grids])
    spacing = np.median(spacings, axis=0)
    finest, next_finest, coarsest = np.argsort(spacing)
    if spacing[coarsest] > ANISOTROPY_THRESHOLD * spacing[next_finest]:
        # Keep the detail of the scans with the thinnest slices.
        spacing[coarsest] = max(np.percentile(spacings[:, coarsest], 10), spacing[next_finest])
    volume_mm3 = np.median(spacings * [grid.shape for grid in grids], axis=0).prod()
    voxel_mm3 = volume_mm3 / (resolved(settings.max_voxels) or math.inf)
    if voxel_mm3 > spacing.prod() and resolved(settings.max_excess) > 1:
        for_lesions = _smallest_structure_mm3(cases) / MIN_PART_VOXELS
        voxel_mm3 = np.clip(for_lesions, voxel_mm3 / resolved(settings.max_excess), voxel_mm3)
    floor = spacing[finest]
    while spacing.prod() < voxel_mm3:
        floor *= 1.01
        spacing = np.maximum(spacing, floor)
    x, y, z = (float(f"{side:.6g}") for side in spacing)
    return x, y, z


def _smallest_structure_mm3(cases: Sequence[CheckedCase]) -> float:
    return _least_median(cases, lambda parts, grid: parts.sizes.max() * grid.voxel_ml * 1000)


def fit_image_pixels(cases: Sequence[CheckedCase], settings: PreprocessingSettings) -> int:
    """Returns the common size of 2D images. Thin structures, such as vessels, raise the limit."""

    def affordable_reduction(parts: Parts, grid: Grid) -> float:
        voxels = parts.voxels.without_last_axis()
        zoom = MAX_BOUNDARY_FRACTION * len(voxels) / len(voxels.boundary())
        return zoom**2 / math.prod(grid.shape)

    pixels = round(median(math.prod(checked.stats.shape) for checked in cases))
    max_pixels = resolved(settings.max_voxels) or pixels
    if pixels <= max_pixels or settings.max_excess == 1:
        return min(pixels, max_pixels)
    needed = 1 / _least_median(cases, affordable_reduction)
    return min(
        pixels, round(np.clip(needed, max_pixels, resolved(settings.max_excess) * max_pixels))
    )


def _least_median(cases: Sequence[CheckedCase], measure: Callable[[Parts, Grid], float]) -> float:
    """Measures each label in some of the masks, and returns the least of the labels' medians."""
    labelled, values = [c for c in cases if c.stats.mask_values], defaultdict(list)
    for checked in labelled[:: math.ceil(len(labelled) / MEASURED_MASKS) or 1]:
        grid = checked.stats.stored_grid
        loaded = load_mask(checked.case, grid) if grid else load_case(checked.case)
        assert loaded.mask is not None
        for label, parts in parts_by_label(loaded.mask, loaded.overlaps).items():
            values[checked.labels[label]].append(measure(parts, loaded.image.grid))
    return min(map(median, values.values()), default=math.inf)


def _has_several_ct(cases: Sequence[CheckedCase]) -> bool:
    return any(checked.stats.modalities.count("ct") > 1 for checked in cases)


def _ct_values(cases: Sequence[CheckedCase], rank: int) -> Array:
    """Pools the foreground of each case's CT channel with this index among its CT channels."""
    rows = [checked.stats.ct_quantiles[rank : rank + 1].ravel() for checked in cases]
    values = np.concatenate(rows)
    return values if values.size else np.array([-1000.0, 1000.0])


def _is_suv(values: Array) -> bool:
    return bool(values.min() > -1 and np.median(values) < MAX_USUAL_SUV / 5)


def _ct_window(values: Array, may_be_suv: bool) -> IntensityWindow:
    if may_be_suv and _is_suv(values):
        # A margin in HU would swamp it. The window starts at 0, so that edges keep their contrast.
        high = round(float(np.percentile(values, 99.5)), 3)
        mean, std = round(float(values.mean()), 3), round(float(values.std()), 3)
        return IntensityWindow(low=0, high=max(high, 1), mean=mean, std=std or 1)
    low, high = np.percentile(values, (0.5, 99.5)).round().tolist()
    clipped = np.clip(values, low, high)
    return IntensityWindow(
        low=low - CT_MARGIN_HU,
        high=high + CT_MARGIN_HU,
        mean=round(float(clipped.mean()), 1),
        std=round(max(float(clipped.std()), CT_MARGIN_HU / 2), 1),
    )
