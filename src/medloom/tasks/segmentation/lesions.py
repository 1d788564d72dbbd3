"""Lesion-wise detection. A lesion is a connected component: 26-connected, or 8-connected in 2D."""

import numpy as np

from medloom.data.components import Parts
from medloom.data.voxel_sets import VoxelSet

MIN_IOU = 0.1
"""The overlap that detects a lesion, as in the PI-CAI challenge."""


def lesion_counts(predicted: VoxelSet, truth: VoxelSet) -> dict[str, float]:
    """Matches lesions one to one, greedily by IoU, so that one blob cannot detect them all."""
    true_parts, predicted_parts = Parts.of(truth), Parts.of(predicted)
    lesions, lesion_sizes = true_parts.part_of_run, true_parts.sizes
    candidates, candidate_sizes = predicted_parts.part_of_run, predicted_parts.sizes

    true_runs, predicted_runs, voxels = truth.overlaps(predicted)
    keys = lesions[true_runs].astype(np.int64) * len(candidate_sizes) + candidates[predicted_runs]
    pairs, pair_of_overlap = np.unique(keys, return_inverse=True)
    lesion, candidate = np.divmod(pairs, len(candidate_sizes))
    shared = np.bincount(pair_of_overlap, voxels)
    iou = shared / (lesion_sizes[lesion] + candidate_sizes[candidate] - shared)

    detected, matched = set(), set()
    for pair in np.argsort(-iou, kind="stable")[: np.count_nonzero(iou >= MIN_IOU)]:
        if lesion[pair] not in detected and candidate[pair] not in matched:
            detected.add(lesion[pair])
            matched.add(candidate[pair])
    return {
        "true_lesions": len(lesion_sizes),
        "detected_lesions": len(detected),
        "false_positive_lesions": len(candidate_sizes) - len(matched),
    }
