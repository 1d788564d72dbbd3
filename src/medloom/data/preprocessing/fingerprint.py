"""Spacing and normalisation from the training scans, by nnU-Net's rules (Isensee et al., 2021)."""

from collections.abc import Sequence

import numpy as np

from medloom.core.settings import Shape, Spacing
from medloom.data.settings import IntensityWindow, ModalitySettings, PreprocessingSettings
from medloom.data.stats import CaseStats
from medloom.io.volume import IMAGE_THICKNESS_MM, is_single_slice

THICK_SLICES = 3
"""From this ratio of spacings on, a scan is a stack of slices."""

CT_MARGIN_HU = 50
"""A CT window reaches this far past the labelled values, so that edges keep their contrast."""


def fit_preprocessing(
    settings: PreprocessingSettings, scans: Sequence[CaseStats]
) -> PreprocessingSettings:
    """Settings for exactly the modalities of `scans`, with no `auto` left."""
    fitted = {}
    for modality in sorted({modality for facts in scans for modality in facts.modalities}):
        own = [facts for facts in scans if modality in facts.modalities]
        given = settings.modalities.get(modality, ModalitySettings())
        spacing, intensity = settings.spacing_mm or given.spacing_mm, given.intensity
        if spacing == "auto":
            spacing = _typical_spacing(own, settings.max_voxels)
        if is_single_slice(own[0].spacing_mm):
            spacing = (spacing[0], spacing[1], IMAGE_THICKNESS_MM)
        if intensity == "auto":
            intensity = settings.intensity or (_ct_window(own) if modality == "ct" else "zscore")
        fitted[modality] = ModalitySettings(spacing_mm=spacing, intensity=intensity)
    return settings.model_copy(update={"modalities": fitted})


def _typical_spacing(scans: Sequence[CaseStats], max_voxels: int | None) -> Spacing:
    spacings = np.array([facts.spacing_mm for facts in scans])
    spacing = np.median(spacings, axis=0)
    finest, next_finest, coarsest = np.argsort(spacing)
    if spacing[coarsest] > THICK_SLICES * spacing[next_finest]:
        # Keep the detail of the scans with the thinnest slices.
        spacing[coarsest] = max(np.percentile(spacings[:, coarsest], 10), spacing[next_finest])
    extent_mm = np.median(spacings * [facts.shape for facts in scans], axis=0)
    floor = spacing[finest]
    while max_voxels and np.prod(extent_mm / spacing) > max_voxels:
        floor *= 1.01
        spacing = np.maximum(spacing, floor)
    x, y, z = (float(f"{side:.6g}") for side in spacing)
    return x, y, z


def _ct_window(scans: Sequence[CaseStats]) -> IntensityWindow:
    values = np.concatenate([facts.ct_quantiles for facts in scans])
    values = values if values.size else np.array([-1000.0, 1000.0])
    low, high = np.percentile(values, (0.5, 99.5)).round().tolist()
    kept = np.clip(values, low, high)
    return IntensityWindow(
        low=low - CT_MARGIN_HU,
        high=high + CT_MARGIN_HU,
        mean=round(float(kept.mean()), 1),
        std=round(max(float(kept.std()), CT_MARGIN_HU / 2), 1),
    )


def fit_patch_size(shape: Sequence[float], max_voxels: int, step: Shape) -> Shape:
    """The crop nearest to `shape`, in whole `step`s, within a budget of voxels.

    The side that covers the most of the scan shrinks first.
    """
    steps = np.array(step)
    crop = np.maximum(np.ceil(np.divide(shape, steps)), 1).astype(int) * steps
    while crop.prod() > max_voxels and (crop > steps).any():
        axis = np.where(crop > steps, crop / shape, 0).argmax()
        crop[axis] -= steps[axis]
    x, y, z = crop.tolist()
    return x, y, z
