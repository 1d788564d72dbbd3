"""Plans the patch size for inference, which may be larger than that for training."""

import numpy as np

from medloom.core.errors import UserError
from medloom.core.settings import resolved
from medloom.data.preprocessing.volumes import CachedVolume
from medloom.data.training_data import TrainingData
from medloom.methods.planning.patch_size import check_patch_size
from medloom.methods.segment.settings import SegmentConfig

MAX_GROWTH = 3
"""A window is at most this many patches wide, which bounds the memory of a prediction."""


def plan_window(config: SegmentConfig, data: TrainingData[CachedVolume]) -> SegmentConfig:
    """A 2D network predicts whole slices of a volume, so that few voxels are computed twice."""
    patch_size, multiple = np.array(resolved(config.crop)), np.array(config.patch_size_multiple)
    # The statistics of instance normalisation would change with the size of the input.
    takes_any_size = config.network == "unet" and config.unet.normalisation == "weight"
    in_plane, size = patch_size > 1, patch_size
    if takes_any_size and data.dimensions == 3 and not in_plane.all():
        # A slice may be rotated in its plane, so the window is square.
        side = np.median([np.compress(in_plane, scan.shape).max() for scan in data.train])
        whole = np.ceil(side / multiple).astype(int) * multiple
        size = np.where(in_plane, whole.clip(patch_size, MAX_GROWTH * patch_size), 1)
    config = config.filled({"window": {"size": size.tolist() if any(size > patch_size) else None}})
    if window_size := resolved(config.window.size):
        if data.dimensions == 2:
            raise UserError("window.size is for volumes. For 2D images, set crop.")
        minimum = resolved(config.crop)
        check_patch_size("window.size", window_size, config.patch_size_multiple, minimum)
    return config
