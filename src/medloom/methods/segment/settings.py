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
    """Architecture: a residual U-Net, or HySparK's fine-tuning network. `--init` selects it."""
    encoder: HybridEncoderSettings = HybridEncoderSettings()
    """Sizes of the hybrid network."""
    unet: UNetSettings = UNetSettings()
    """Sizes of the U-Net."""
    supervised_scales: Count = 1
    """Deep supervision: the number of decoder scales with a loss. Its weight halves at each."""
    window: SlidingWindowSettings = SlidingWindowSettings()

    @property
    def patch_size_multiple(self) -> Shape:
        """Each side of the patch size must be a multiple of these."""
        if self.network == "hybrid":
            return (self.encoder.token_size,) * 3
        x, y, z = map(math.prod, zip(*resolved(self.unet.strides), strict=True))
        return x, y, z


class SegmentConfig(SegmentModel, VolumeRunConfig):
    kept_with_model = SegmentModel

    foreground: Fraction = 0.5
    """Foreground oversampling: the fraction of patches that are centred on a labelled voxel."""

    @model_validator(mode="after")
    def _check_flip(self) -> Self:
        if self.augment.flip[0]:
            raise ValueError("augment.flip must start with 0: that flip would swap left and right")
        return self


CONFIG = SegmentConfig
