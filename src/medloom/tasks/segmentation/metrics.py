"""Segmentation metrics. They are undefined if both prediction and ground truth are empty."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np

from medloom.core.errors import UserError
from medloom.core.settings import Spacing
from medloom.data.cases import Case
from medloom.data.labels import IGNORED, Labels, pair_labels
from medloom.data.masks import Nesting, values_of, with_nested
from medloom.data.reading import LoadedCase
from medloom.data.voxel_sets import EncodedLabelMap, VoxelSet
from medloom.io.model_folder import COLOUR
from medloom.io.volume import Array, Grid, is_single_slice
from medloom.tasks.segmentation.lesions import lesion_counts
from medloom.tasks.segmentation.surfaces import hausdorff_95, surface_dice


def dice(predicted: Array, truth: Array) -> float:
    total = np.count_nonzero(predicted) + np.count_nonzero(truth)
    return 2 * np.count_nonzero(predicted & truth) / total if total else math.nan


def mean_of_defined(scores: Iterable[float]) -> float:
    defined = [score for score in scores if not math.isnan(score)]
    return fmean(defined) if defined else math.nan


def diagonal_mm(shape: tuple[int, ...], spacing_mm: Spacing) -> float:
    dims = 2 if is_single_slice(spacing_mm) else 3
    return float(np.linalg.norm(np.multiply(shape, spacing_mm)[:dims]))


def _dice_and_iou(predicted: VoxelSet, truth: VoxelSet) -> tuple[float, float]:
    shared, total = int(predicted.overlaps(truth)[2].sum()), len(predicted) + len(truth)
    return (2 * shared / total, shared / (total - shared)) if total else (math.nan, math.nan)


def _surface_scores(
    predicted: VoxelSet, truth: VoxelSet, spacing_mm: Spacing, tolerance_mm: float
) -> dict[str, float]:
    """A false negative or false positive structure gets the worst value of each metric.

    For HD95 that is the scan's diagonal. Leaving the structure out would reward the error.
    """
    if not (predicted or truth):
        return {"nsd": math.nan, "hd95": math.nan}
    if not (predicted and truth):
        return {"nsd": 0.0, "hd95": diagonal_mm(truth.shape, spacing_mm)}
    if is_single_slice(spacing_mm):
        predicted, truth = predicted.without_last_axis(), truth.without_last_axis()
    spacing = spacing_mm[: len(truth.shape)]
    return {
        "nsd": surface_dice(predicted, truth, spacing, tolerance_mm),
        "hd95": hausdorff_95(predicted, truth, spacing),
    }


@dataclass(frozen=True)
class MatchedMasks:
    """A case's predicted structures beside its ground truth, on the scan's grid."""

    grid: Grid
    image: Callable[[], Array]
    """Returns what `displayed` gives, which only a figure needs."""
    pairs: Iterator[tuple[str, VoxelSet, VoxelSet]]
    """Yields each shared label with its ground-truth mask and its predicted mask."""
    unscored: Sequence[str]
    """The case's labels that the prediction does not know."""

    @classmethod
    def of(
        cls,
        scan: LoadedCase,
        predictions: Iterable[tuple[str, Sequence[int], VoxelSet]],
        unscored: Sequence[str],
    ) -> "MatchedMasks":
        """Each prediction has a name, its labels in the ground truth, and its voxels."""
        assert scan.mask is not None
        truth = EncodedLabelMap(scan.mask)
        ignored = truth.voxels_of([IGNORED])
        pairs = (
            (name, truth.voxels_of(values_of(labels, scan.overlaps)), predicted - ignored)
            for name, labels, predicted in predictions
        )
        return cls(scan.image.grid, lambda: displayed(scan), pairs, unscored)


def displayed(scan: LoadedCase) -> Array:
    """Returns a scan's first channel, or a colour image with its channels last."""
    voxels = scan.image.voxels
    return np.moveaxis(voxels, 0, -1) if scan.modalities == COLOUR else voxels[0]


def match_label_map(
    case: Case, scan: LoadedCase, label_map: Array, labels: Labels, nesting: Nesting
) -> MatchedMasks:
    """`labels` names the values of `label_map`, and `nesting` lists the values nested in each."""
    true_labels, encoded = case.source.labels or {}, EncodedLabelMap(label_map)
    values = pair_labels(true_labels, labels)
    predictions = (
        (name, [true_value], encoded.voxels_of(with_nested(value, nesting)))
        for name, (true_value, value) in values.items()
    )
    paired = {true_value for true_value, _ in values.values()}
    unscored = [name for value, name in true_labels.items() if value not in paired]
    return MatchedMasks.of(scan, predictions, unscored)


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
    postprocessed: "CaseScores | None" = None
    """The scores with the postprocessing that a validation tries."""
    largest_foreground: "CaseScores | None" = None
    """The same scores, if it also tries keeping the largest component of all labels together."""
    prediction: bytes = field(default=b"", compare=False, repr=False)
    """A validation's compressed label map, so that its report need not predict it again."""

    @classmethod
    def of(cls, masks: MatchedMasks, tolerance_mm: float | None) -> "CaseScores":
        """Without a tolerance, as in validation, it gives only Dice and the sizes."""
        grid, by_label = masks.grid, {}
        unit, voxel = ("pixels", 1) if grid.is_single_slice else ("ml", grid.voxel_ml)
        for label, truth, predicted in masks.pairs:
            dice, iou = _dice_and_iou(predicted, truth)
            surface, detection = {}, {}
            if tolerance_mm is not None:
                surface = _surface_scores(predicted, truth, grid.spacing_mm, tolerance_mm)
                detection = {"iou": iou} | lesion_counts(predicted, truth)
            sizes = {f"true_{unit}": len(truth) * voxel, f"found_{unit}": len(predicted) * voxel}
            by_label[label] = {"dice": dice} | surface | sizes | detection
        return cls(by_label, diagonal_mm(grid.shape, grid.spacing_mm), masks.unscored)

    def postprocessed_for(self, labels: Collection[str]) -> "CaseScores":
        tried = (self.postprocessed or self).by_label
        by_label = self.by_label | {label: tried[label] for label in tried.keys() & labels}
        return replace(self, by_label=by_label, postprocessed=None)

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
