"""Settings of `segment`."""

from typing import Literal

from medloom.core.settings import Auto, Count, Fraction
from medloom.inference.settings import SlidingWindowSettings
from medloom.methods.planning.settings import PlannedRunConfig
from medloom.methods.settings import (
    AdaptedRunConfig,
    ImageModelSettings,
    NetworkChoice,
    VolumeModelSettings,
)


class SegmentModel(NetworkChoice, VolumeModelSettings, ImageModelSettings):
    network: Literal["unet", "hybrid", "timm", "transformers"] = "hybrid"
    """Architecture: a U-Net, HySparK's network, or a library's 2D `backbone`. `--init` sets it."""
    supervised_scales: Count = 1
    """Deep supervision: the number of decoder scales with a loss. Its weight halves at each."""
    window: SlidingWindowSettings = SlidingWindowSettings()
    find_orientation: bool | Auto = False
    """Orientation search: whether thick slices are turned to where the model is most confident."""


class SegmentConfig(SegmentModel, PlannedRunConfig, AdaptedRunConfig):
    kept_with_model, planned_groups = SegmentModel, (*PlannedRunConfig.planned_groups, "augment")

    foreground: Fraction = 0.5
    """Foreground oversampling: the fraction of patches that are centred on a labelled voxel."""
    labelled_scans: Fraction = 0
    """Minimum fraction of patches from scans whose mask is not empty."""
    batch_dice: bool = False
    """Batch Dice: whether the Dice loss treats the global batch as one volume."""
    any_orientation: bool | Auto = False
    """Any orientation of 2D images or thick slices. `auto` is for colour and oblique MR."""
    swapped_labels: tuple[tuple[str, str], ...] | Auto = ()
    """Pairs of labels that a left-right flip swaps. `auto` finds them by their names and masks."""


CONFIG = SegmentConfig
