"""Settings of `segment`."""

from typing import Literal

from medloom.core.settings import Auto, Count, Fraction
from medloom.inference.settings import SlidingWindowSettings
from medloom.methods.settings import (
    AdaptedRunConfig,
    ImageModelSettings,
    NetworkChoice,
    VolumeModelSettings,
    VolumeRunConfig,
)


class SegmentModel(NetworkChoice, VolumeModelSettings, ImageModelSettings):
    network: Literal["unet", "hybrid", "timm", "transformers"] = "hybrid"
    """Architecture: a U-Net, HySparK's network, or a library's 2D `backbone`. `--init` sets it."""
    supervised_scales: Count = 1
    """Deep supervision: the number of decoder scales with a loss. Its weight halves at each."""
    window: SlidingWindowSettings = SlidingWindowSettings()


class SegmentConfig(SegmentModel, VolumeRunConfig, AdaptedRunConfig):
    kept_with_model = SegmentModel

    foreground: Fraction = 0.5
    """Foreground oversampling: the fraction of patches that are centred on a labelled voxel."""
    any_orientation: bool | Auto = False
    """Flips and any rotation of 2D images. `auto` is true for colour, unless a label has a side."""


CONFIG = SegmentConfig
