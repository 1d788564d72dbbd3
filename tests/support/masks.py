"""The segmentation metrics of two boolean arrays."""

import numpy as np

from medloom.data.voxel_sets import VoxelSet
from medloom.io.volume import Grid
from medloom.tasks.segmentation.metrics import CaseScores, MatchedMasks


def mask_scores(predicted, truth, spacing_mm, tolerance_mm):
    grid = Grid(truth.shape, np.diag([*spacing_mm, 1]))
    pairs = [("label", VoxelSet.of(truth), VoxelSet.of(predicted))]
    scores = CaseScores.of(MatchedMasks(grid, None, pairs, ()), tolerance_mm).by_label["label"]
    return {name: scores[name] for name in ("dice", "nsd", "hd95")}
