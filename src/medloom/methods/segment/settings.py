"""Settings of `segment`."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from medloom.core.settings import Auto, Count, Fraction, Settings, Shape, resolved
from medloom.methods.settings import VolumeModelSettings, VolumeRunConfig
from medloom.networks.settings import HybridEncoderSettings
from medloom.tasks.settings import SlidingWindowSettings


class UNetSettings(Settings):
    widths: tuple[Count, ...] = Field((32, 64, 128, 256, 320, 320), min_length=2)
    """Channels at each level, fine to coarse. Small crops use only the first few."""
    blocks: Count = 2
    """Residual convolutions at each level of the encoder but the finest."""
    finest_blocks: Annotated[int, Field(ge=0)] = 1
    """Residual convolutions at the encoder's finest level, where they cost the most."""
    strides: tuple[Shape, ...] | Auto = "auto"
    """From each level to the next; `auto` halves the fine axes first, down to 4 voxels."""
    kernels: tuple[Shape, ...] | Auto = "auto"
    """At each level; `auto` is 3, or 1 along an axis that is still much coarser than the rest."""

    @property
    def used_widths(self) -> tuple[int, ...]:
        return self.widths[: len(resolved(self.strides)) + 1]

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        if self.strides != "auto" and not 0 < len(self.strides) < len(self.widths):
            raise ValueError(f"{len(self.widths)} widths allow 1 to {len(self.widths) - 1} strides")
        if self.kernels != "auto":
            if self.strides == "auto" or len(self.kernels) != len(self.strides) + 1:
                raise ValueError("kernels need strides, and one entry more than those")
            if any(side % 2 == 0 for kernel in self.kernels for side in kernel):
                raise ValueError("the sides of kernels must be odd")
        return self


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
