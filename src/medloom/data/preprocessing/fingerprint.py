"""Spacing and normalisation from the training scans, by nnU-Net's rules (Isensee et al., 2021)."""

from collections.abc import Sequence

import numpy as np

from medloom.core.settings import Shape, Spacing
from medloom.data.settings import IntensityWindow, ModalitySettings, PreprocessingSettings
from medloom.data.stats import CaseStats
from medloom.io.volume import IMAGE_THICKNESS_MM, is_single_slice

ANISOTROPY_THRESHOLD = 3
"""A scan is anisotropic if the ratio of its spacings exceeds this."""

CT_MARGIN_HU = 50
"""A CT window reaches this far past the labelled values, so that edges keep their contrast."""


def fit_preprocessing(
    settings: PreprocessingSettings, scans: Sequence[CaseStats]
) -> PreprocessingSettings:
    """Returns settings for exactly the modalities of `scans`, with every `auto` resolved."""
    fitted = {}
    for modality in sorted({modality for stats in scans for modality in stats.modalities}):
        matching = [stats for stats in scans if modality in stats.modalities]
        requested = settings.modalities.get(modality, ModalitySettings())
        spacing, intensity = settings.spacing_mm or requested.spacing_mm, requested.intensity
        if spacing == "auto":
            spacing = _typical_spacing(matching, settings.max_voxels)
        if is_single_slice(matching[0].spacing_mm):
            spacing = (spacing[0], spacing[1], IMAGE_THICKNESS_MM)
        if intensity == "auto":
            intensity = settings.intensity or (
                _ct_window(matching) if modality == "ct" else "zscore"
            )
        fitted[modality] = ModalitySettings(spacing_mm=spacing, intensity=intensity)
    return settings.model_copy(update={"modalities": fitted})


def _typical_spacing(scans: Sequence[CaseStats], max_voxels: int | None) -> Spacing:
    spacings = np.array([stats.spacing_mm for stats in scans])
    spacing = np.median(spacings, axis=0)
    finest, next_finest, coarsest = np.argsort(spacing)
    if spacing[coarsest] > ANISOTROPY_THRESHOLD * spacing[next_finest]:
        # Keep the detail of the scans with the thinnest slices.
        spacing[coarsest] = max(np.percentile(spacings[:, coarsest], 10), spacing[next_finest])
    extent_mm = np.median(spacings * [stats.shape for stats in scans], axis=0)
    floor = spacing[finest]
    while max_voxels and np.prod(extent_mm / spacing) > max_voxels:
        floor *= 1.01
        spacing = np.maximum(spacing, floor)
    x, y, z = (float(f"{side:.6g}") for side in spacing)
    return x, y, z


def _ct_window(scans: Sequence[CaseStats]) -> IntensityWindow:
    values = np.concatenate([stats.ct_quantiles for stats in scans])
    values = values if values.size else np.array([-1000.0, 1000.0])
    low, high = np.percentile(values, (0.5, 99.5)).round().tolist()
    clipped = np.clip(values, low, high)
    return IntensityWindow(
        low=low - CT_MARGIN_HU,
        high=high + CT_MARGIN_HU,
        mean=round(float(clipped.mean()), 1),
        std=round(max(float(clipped.std()), CT_MARGIN_HU / 2), 1),
    )


def fit_patch_size(shape: Sequence[float], max_voxels: int, step: Shape) -> Shape:
    """Returns the patch size nearest to `shape`, in multiples of `step`, within `max_voxels`.

    The side that covers the largest fraction of the scan shrinks first.
    """
    steps = np.array(step)
    patch = np.maximum(np.ceil(np.divide(shape, steps)), 1).astype(int) * steps
    while patch.prod() > max_voxels and (patch > steps).any():
        axis = np.where(patch > steps, patch / shape, 0).argmax()
        patch[axis] -= steps[axis]
    x, y, z = patch.tolist()
    return x, y, z
