"""How well a found structure matches the true one. Where both are empty, no score is defined."""

import math
import warnings
from collections.abc import Iterable
from statistics import fmean

import numpy as np
import torch

from medloom.core.settings import Spacing
from medloom.data.grids import bounding_box
from medloom.io.volume import Array, is_single_slice


def dice(found: Array, truth: Array) -> float:
    total = np.count_nonzero(found) + np.count_nonzero(truth)
    return 2 * np.count_nonzero(found & truth) / total if total else math.nan


def mean_of_defined(scores: Iterable[float]) -> float:
    defined = [score for score in scores if not math.isnan(score)]
    return fmean(defined) if defined else math.nan


def diagonal_mm(shape: tuple[int, ...], spacing_mm: Spacing) -> float:
    return float(
        np.linalg.norm(np.multiply(shape, spacing_mm)[: 2 if is_single_slice(spacing_mm) else 3])
    )


def mask_scores(
    found: Array, truth: Array, spacing_mm: Spacing, tolerance_mm: float
) -> dict[str, float]:
    """Dice, surface Dice and the 95th percentile of the Hausdorff distance, in mm.

    A structure that is missed or falsely found gets the worst of each, the scan's diagonal for the
    distance: leaving it out would reward the miss.
    """
    if not (found.any() or truth.any()):
        return dict.fromkeys(("dice", "nsd", "hd95"), math.nan)
    if not (found.any() and truth.any()):
        return {"dice": 0.0, "nsd": 0.0, "hd95": diagonal_mm(truth.shape, spacing_mm)}

    from monai.metrics import compute_hausdorff_distance, compute_surface_dice

    box: tuple[slice | int, ...] = tuple(bounding_box(found | truth))
    spacing = spacing_mm[:2] if is_single_slice(spacing_mm) else spacing_mm
    box = (*box[:2], 0) if is_single_slice(spacing_mm) else box
    # The margin keeps MONAI from taking a structure one slice thick for a 2D one.
    pair = [torch.from_numpy(np.pad(mask[box], 1))[None, None] for mask in (found, truth)]
    # Spacings are stored in float32, so a neighbour at exactly the tolerance may read just past it.
    within = [tolerance_mm * (1 + 1e-5)]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # MONAI's, about itself
        nsd = compute_surface_dice(*pair, within, True, spacing=spacing, use_subvoxels=True)
        hd95 = compute_hausdorff_distance(*pair, True, percentile=95, spacing=spacing)
    return {"dice": dice(found[box], truth[box]), "nsd": float(nsd), "hd95": float(hd95)}
