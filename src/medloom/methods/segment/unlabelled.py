"""Decides whether a run of `segment` learns from its unlabelled scans, and from how many."""

import math
from statistics import median

from medloom.core.console import note, warn
from medloom.core.errors import UserError, counted
from medloom.core.settings import Tree, resolved
from medloom.data.preprocessing.volumes import CachedVolume
from medloom.data.training_data import TrainingData
from medloom.methods.segment.settings import SegmentConfig
from medloom.networks.encoders.families import IMAGE_ENCODERS

MIN_EPOCHS = 200
"""With fewer patches from each labelled scan, the time is better spent on those scans."""
MIN_PASSES = 50
"""The patches must also cover each labelled scan this often, or the first teacher is unfinished."""
MIN_TEACHER_DICE = 0.9
"""A network that fits its own training masks less well lacks time, not data."""
ONE_STUDENT: Tree = {"fractions": [0.8], "peak": 0.4}
TWO_STUDENTS: Tree = {"fractions": [0.5, 0.8], "peak": 1}
MIN_EPOCHS_FOR_TWO_STUDENTS = 10_000
"""In so long a run, more training does not improve the first teacher, but a second round does."""
FULL_ADAPTATION = "fine-tune", "auto"
"""`auto` freezes layers only in 2D encoders."""
LABELLING_FRACTION = 0.2
"""Pseudo-labelling may take about this fraction of the compute."""
LABELLING_COST = 0.7
"""Predicting a voxel, with overlapping windows, takes this fraction of training on it."""
PREPROCESSING_FRACTION = 0.1
"""The unlabelled scans may take about this fraction of `--minutes` to read and preprocess."""
SECONDS_PER_SCAN, SECONDS_PER_VOXEL = 0.02, 1.25e-7


def plan_unlabelled(
    config: SegmentConfig, data: TrainingData[CachedVolume], epochs: float
) -> SegmentConfig:
    """`epochs` is the number of patches that a supervised run takes from each labelled scan."""
    min_dice = MIN_TEACHER_DICE if config.unlabelled == "auto" else 0.0
    stages = TWO_STUDENTS if epochs >= MIN_EPOCHS_FOR_TWO_STUDENTS else ONE_STUDENT
    config = config.filled({"self_training": stages | {"min_teacher_dice": min_dice}})
    if config.unlabelled == "auto" and data.unlabelled:
        if reason := _reason_against(config, data, epochs):
            scans = counted(len(data.unlabelled), "training scan")
            note(
                f"Leaving out {scans} without a mask, since {reason}. "
                "To learn from them anyway, add --set unlabelled=use."
            )
        config = config.changed({"unlabelled": "ignore" if reason else "use"})
    elif config.unlabelled == "use" and data.unlabelled and _is_short(config, data, epochs):
        warn(
            "in so short a run, pseudo-labels are often wrong and do harm. "
            "unlabelled=auto would leave those scans out."
        )
    if config.unlabelled != "use" or not data.unlabelled:
        return config.filled({"unlabelled": "ignore", "self_training": {"max_scans": None}})
    # The features of frozen layers are cached together with the masks, which change here.
    config = config.filled({"adaptation": {"cached_views": 0}})
    if config.adaptation.cached_views:
        raise UserError("adaptation.cached_views must be 0 in a run with unlabelled scans.")
    trained_voxels = epochs * len(data.train) * math.prod(resolved(config.crop))
    students = len(resolved(config.self_training.fractions))
    labelling = LABELLING_COST * math.prod(data.median_shape()) * students
    count = min(len(data.unlabelled), math.ceil(LABELLING_FRACTION * trained_voxels / labelling))
    if config.minutes:
        stats = [scan.checked.stats for scan in data.train]
        voxels = median(math.prod(entry.shape) * len(entry.modalities) for entry in stats)
        seconds = SECONDS_PER_SCAN + SECONDS_PER_VOXEL * voxels
        count = min(count, math.ceil(PREPROCESSING_FRACTION * 60 * config.minutes / seconds))
    return config.filled({"self_training": {"max_scans": count}})


def _reason_against(config: SegmentConfig, data: TrainingData[CachedVolume], epochs: float) -> str:
    if len(data.unlabelled) < len(data.train):
        return "most training scans have one"
    if config.network in IMAGE_ENCODERS or config.freeze or config.adapt not in FULL_ADAPTATION:
        return "their benefit is untested with this encoder or adaptation"
    return "the run is too short to gain from them" if _is_short(config, data, epochs) else ""


def _is_short(config: SegmentConfig, data: TrainingData[CachedVolume], epochs: float) -> bool:
    passes = epochs * math.prod(resolved(config.crop)) / math.prod(data.median_shape())
    return epochs < MIN_EPOCHS or passes < MIN_PASSES
