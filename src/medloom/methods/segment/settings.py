"""Settings of `segment`."""

import math
from typing import Literal, Self

from pydantic import model_validator

from medloom.core.settings import Count, Fraction, Shape, resolved
from medloom.inference.settings import SlidingWindowSettings
from medloom.methods.settings import VolumeModelSettings, VolumeRunConfig
from medloom.networks.settings import HybridEncoderSettings, UNetSettings


class SegmentModel(VolumeModelSettings):
    network: Literal["unet", "hybrid"] = "hybrid"
    """A residual U-Net, or HySparK's fine-tuning network. `--init` picks the one that fits."""
    encoder: HybridEncoderSettings = HybridEncoderSettings()
    """Sizes of the hybrid network."""
    unet: UNetSettings = UNetSettings()
    """Sizes of the U-Net."""
    supervised_scales: Count = 1
    """Scales of the decoder that get a loss, each half as much as the one before."""
    window: SlidingWindowSettings = SlidingWindowSettings()

    @property
    def crop_step(self) -> Shape:
        """The network takes crops whose sides are multiples of these."""
        if self.network == "hybrid":
            return (self.encoder.patch,) * 3
        x, y, z = map(math.prod, zip(*resolved(self.unet.strides), strict=True))
        return x, y, z


class SegmentConfig(SegmentModel, VolumeRunConfig):
    kept_with_model = SegmentModel

    foreground: Fraction = 0.5
    """Share of the crops that is centred on a labelled voxel."""

    @model_validator(mode="after")
    def _keep_sides(self) -> Self:
        if self.augment.flip[0]:
            raise ValueError(
                "augment.flip must start with 0: that mirror would swap left and right"
            )
        return self


CONFIG = SegmentConfig
