"""Keeps only the largest component of a structure that is always in one piece."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from medloom.data.components import MAX_GAP, Parts, PartsSummary
from medloom.data.labels import Labels, label_key
from medloom.data.masks import Nesting, with_nested
from medloom.data.preprocessing.base import ScanInput
from medloom.data.preprocessing.volumes import CachedVolume
from medloom.data.voxel_sets import EncodedLabelMap, VoxelSet
from medloom.io.volume import Array
from medloom.tasks.segmentation.metrics import CaseScores, mean_of_defined, metric_by_label

MIN_MASKS = 5
"""Fewer masks than this do not show that a structure is always in one piece."""
DICE_TOLERANCE = 0.001
MAX_BROKEN_FRACTION = 0.03
"""If at most this fraction of an organ's masks is in pieces, those count as annotation errors."""
MAX_PAIRED_FRACTION = 0.1
"""A structure is paired if, in more masks than this, a second part is a tenth of the largest."""
LESIONS = re.compile(
    r"l[eä]si[oó]n|tumou?r|cancer|omas?\b|metasta|nodule|node|cyst|polyp|mass(es)?\b|plaque|bleed|"
    r"rrhage|infarct|stroke|calcif|aneurysm|malign|benign|[gcp]tv|edema|necro|stone|fracture"
)
"""Any patient may have several of these, even if no training patient has."""


def single_piece_labels(
    cases: Iterable[CachedVolume], labels: Labels, min_masks: int = MIN_MASKS
) -> list[int]:
    """Returns the labels that the ground-truth masks show in one piece."""
    summaries: dict[str, list[PartsSummary]] = defaultdict(list)
    for case in cases:
        for name, summary in case.parts().items():
            summaries[label_key(name)].append(summary)
    return [
        value
        for value, name in labels.items()
        if not LESIONS.search(key := label_key(name))
        and len(summaries[key]) >= min_masks
        # An unnamed label, or one of only two, could be a lesion, so no mask may be in pieces.
        and _is_one_piece(
            summaries[key], 0 if key.isdecimal() or len(labels) < 3 else MAX_BROKEN_FRACTION
        )
    ]


def has_single_piece_foreground(
    cases: Iterable[CachedVolume], labels: Labels, min_masks: int = MIN_MASKS
) -> bool:
    """Returns whether the masks show several labels that together are one piece, as a heart is."""
    keys = [*map(label_key, labels.values())]
    if len(keys) < 2 or any(map(LESIONS.search, keys)):
        return False
    # A mask that lacks a label does not show whether that one joins the others.
    complete = [case for case in cases if {*map(label_key, case.parts())} >= {*keys}]
    masks = [parts for case in complete if (parts := case.foreground_parts())]
    return len(masks) >= min_masks and _is_one_piece(masks, 0)


def _is_one_piece(masks: Sequence[PartsSummary], max_broken: float) -> bool:
    if sum(mask.apart > 0 for mask in masks) > max_broken * len(masks):
        return False
    paired = sum(10 * mask.second > mask.largest for mask in masks)
    return paired <= MAX_PAIRED_FRACTION * len(masks)


def not_harmed(scores: Sequence[CaseScores], candidates: Labels) -> Labels:
    """Returns the candidates whose mean validation Dice postprocessing does not lower."""
    before = metric_by_label(scores, "dice")
    after = metric_by_label([case.postprocessed or case for case in scores], "dice")
    return {
        value: name
        for value, name in candidates.items()
        if name not in before or not mean_of_defined(before[name] - after[name]) > DICE_TOLERANCE
    }


def with_better_foreground(scores: Sequence[CaseScores]) -> tuple[Sequence[CaseScores], bool]:
    """Returns the scores with the largest foreground component, unless it harms a label."""
    tried = [case.largest_foreground or case for case in scores]
    before, after = metric_by_label(scores, "dice"), metric_by_label(tried, "dice")
    if not any(case.largest_foreground for case in scores) or any(
        mean_of_defined(before[name] - after[name]) > DICE_TOLERANCE for name in before
    ):
        return [replace(case, largest_foreground=None) for case in scores], False
    return tried, True


def keep_largest_foreground(classes: Array, scan: ScanInput) -> None:
    """Removes, in place, whatever lies apart from the largest component of all labels together."""
    if voxels := VoxelSet.of(classes.T > 0):
        _remove_distant_parts(classes, scan, voxels, 0)


def keep_largest(
    classes: Array, scan: ScanInput, chosen: Collection[int], labels: Labels, nesting: Nesting
) -> None:
    """Removes, in place, the parts of the `chosen` labels that lie apart from their largest.

    `classes` counts `labels` from 1, on the scan's original grid. A removed part of a nested label
    goes to the label around it.
    """
    if not chosen:
        return
    index_of = {value: index for index, value in enumerate(labels, start=1)}
    encoded = EncodedLabelMap(classes.T)
    # Outer labels come last, so that their removal also takes what inner ones have left to them.
    inner_first = sorted(labels, key=lambda value: len(nesting.get(value, ())))
    for value in filter(chosen.__contains__, inner_first):
        voxels = encoded.voxels_of(index_of[inner] for inner in with_nested(value, nesting))
        if not voxels:
            continue
        around = [index_of[outer] for outer in inner_first if value in nesting.get(outer, ())]
        _remove_distant_parts(classes, scan, voxels, around[0] if around else 0)


def _remove_distant_parts(classes: Array, scan: ScanInput, voxels: VoxelSet, fill: int) -> None:
    """`voxels` are those of `classes.T`, whose first axis is the innermost in memory."""
    gap = np.rint(MAX_GAP * np.divide(scan.volume.grid.spacing_mm, scan.original_grid.spacing_mm))
    parts = Parts.of(voxels)
    parts.select(parts.apart(gap[::-1])).paint(classes.T, fill)
