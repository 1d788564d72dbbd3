"""HySparK's settings. The defaults are the published ones."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from medloom.core.settings import Count
from medloom.methods.settings import VolumeModelSettings, VolumeRunConfig
from medloom.networks.settings import HybridEncoderSettings


class HySparKModel(VolumeModelSettings):
    encoder: HybridEncoderSettings = HybridEncoderSettings()
    decoder_width: Count | None = None
    """Decoder width. It is None in a model that was imported as an encoder alone."""

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        size = self.encoder.token_size
        if self.decoder_width and self.decoder_width < size:
            raise ValueError(f"decoder_width halves at every level, so it must be at least {size}")
        if self.crop != "auto" and any(side % size for side in self.crop):
            raise ValueError(f"each side of crop must be a multiple of the token size, {size}")
        return self


class HySparKConfig(HySparKModel, VolumeRunConfig):
    kept_with_model = HySparKModel

    decoder_width: Count = 768
    """Decoder width: the channels of its coarsest stage. Each finer stage has half as many."""
    mask_ratio: Annotated[float, Field(gt=0, lt=1)] = 0.75
    """Mask ratio: the fraction of the tokens of each training patch (`crop`) that is masked."""


CONFIG = HySparKConfig
