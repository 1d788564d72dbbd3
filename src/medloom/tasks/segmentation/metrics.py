"""Segmentation metrics. They are undefined if both prediction and ground truth are empty."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch

from medloom.core.errors import UserError
from medloom.core.settings import Spacing
from medloom.data.cases import Case
from medloom.data.grids import bounding_box
from medloom.data.labels import IGNORED, Labels, pair_labels
from medloom.data.masks import Nesting, with_nested
from medloom.data.reading import LoadedCase
from medloom.io.volume import Array, is_single_slice


def dice(predicted: Array, truth: Array) -> float:
    total = np.count_nonzero(predicted) + np.count_nonzero(truth)
    return 2 * np.count_nonzero(predicted & truth) / total if total else math.nan


def mean_of_defined(scores: Iterable[float]) -> float:
    defined = [score for score in scores if not math.isnan(score)]
    return fmean(defined) if defined else math.nan


def diagonal_mm(shape: tuple[int, ...], spacing_mm: Spacing) -> float:
    dims = 2 if is_single_slice(spacing_mm) else 3
    return float(np.linalg.norm(np.multiply(shape, spacing_mm)[:dims]))


def mask_scores(
    predicted: Array, truth: Array, spacing_mm: Spacing, tolerance_mm: float
) -> dict[str, float]:
    """Returns Dice, surface Dice (NSD) and the 95th percentile Hausdorff distance in mm (HD95).

    A false negative or false positive structure gets the worst value of each, which for HD95 is the
    scan's diagonal. Leaving it out would reward the error.
    """
    if not (predicted.any() or truth.any()):
        return dict.fromkeys(("dice", "nsd", "hd95"), math.nan)
    if not (predicted.any() and truth.any()):
        return {"dice": 0.0, "nsd": 0.0, "hd95": diagonal_mm(truth.shape, spacing_mm)}

    from monai.metrics import compute_hausdorff_distance, compute_surface_dice

    box: tuple[slice | int, ...] = tuple(bounding_box(predicted | truth))
    spacing = spacing_mm[:2] if is_single_slice(spacing_mm) else spacing_mm
    box = (*box[:2], 0) if is_single_slice(spacing_mm) else box
    # The margin keeps MONAI from taking a structure one slice thick for a 2D one.
    pair = [torch.from_numpy(np.pad(mask[box], 1))[None, None] for mask in (predicted, truth)]
    # Spacings are stored in float32, so a neighbour at exactly the tolerance may read just past it.
    tolerances = [tolerance_mm * (1 + 1e-5)]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # MONAI's, about itself
        nsd = compute_surface_dice(*pair, tolerances, True, spacing=spacing, use_subvoxels=True)
        hd95 = compute_hausdorff_distance(*pair, True, percentile=95, spacing=spacing)
    return {"dice": dice(predicted[box], truth[box]), "nsd": float(nsd), "hd95": float(hd95)}


@dataclass(frozen=True)
class MatchedMasks:
    """A case's predicted structures beside its ground truth, on the scan's grid."""

    scan: LoadedCase
    pairs: Iterator[tuple[str, Array, Array]]
    """Yields each shared label with its ground-truth mask and its predicted mask."""
    unscored: Sequence[str]
    """The case's labels that the prediction does not know."""


def match_label_map(
    case: Case, scan: LoadedCase, label_map: Array, labels: Labels, nesting: Nesting
) -> MatchedMasks:
    """`labels` names the values of `label_map`, and `nesting` lists the values nested in each."""
    true_labels = case.source.labels or {}
    values = pair_labels(true_labels, labels)

    def pairs() -> Iterator[tuple[str, Array, Array]]:
        annotated = scan.mask != IGNORED
        for label, (true_value, value) in values.items():
            predicted = np.isin(label_map, with_nested(value, nesting))
            yield label, scan.region(true_value), predicted & annotated

    paired = {true_value for true_value, _ in values.values()}
    unscored = [name for value, name in true_labels.items() if value not in paired]
    return MatchedMasks(scan, pairs(), unscored)


def require_common_label(case: Case, labels: Labels) -> None:
    if (true_labels := case.source.labels) and not pair_labels(true_labels, labels):
        raise UserError(
            f"the data's labels ({', '.join(true_labels.values())}) and the predictions' "
            f"({', '.join(labels.values())}) have no name in common. Give them the same names."
        )


@dataclass(frozen=True)
class CaseScores:
    by_label: dict[str, dict[str, float]]
    diagonal_mm: float
    unscored: Sequence[str]

    @classmethod
    def of(cls, masks: MatchedMasks, tolerance_mm: float | None) -> "CaseScores":
        """Without a tolerance it skips the surface metrics, which take most of the time."""
        grid, by_label = masks.scan.image.grid, {}
        unit, voxel = ("pixels", 1) if grid.is_single_slice else ("ml", grid.voxel_ml)
        for label, truth, predicted in masks.pairs:
            if tolerance_mm is None:
                scores = {"dice": dice(predicted, truth)}
            else:
                scores = mask_scores(predicted, truth, grid.spacing_mm, tolerance_mm)
            scores[f"true_{unit}"] = np.count_nonzero(truth) * voxel
            scores[f"found_{unit}"] = np.count_nonzero(predicted) * voxel
            by_label[label] = scores
        return cls(by_label, diagonal_mm(grid.shape, grid.spacing_mm), masks.unscored)

    @property
    def dice(self) -> float:
        return mean_of_defined(scores["dice"] for scores in self.by_label.values())


def metric_by_label(scores: Sequence[CaseScores], metric: str) -> dict[str, Array]:
    """Returns each label's value for each case, with NaN where it is undefined."""
    labels = dict.fromkeys(label for case in scores for label in case.by_label)
    return {
        label: np.array([case.by_label.get(label, {}).get(metric, math.nan) for case in scores])
        for label in labels
    }
