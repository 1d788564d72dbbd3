"""HySparK's settings. The defaults are the published ones."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from medloom.core.settings import Count
from medloom.methods.planning.settings import PlannedRunConfig
from medloom.methods.settings import NetworkChoice, VolumeModelSettings


class HySparKModel(NetworkChoice, VolumeModelSettings):
    network: Literal["hybrid", "unet"] = "hybrid"
    """Encoder: HySparK's own, or that of the U-Net which `segment` plans. `--init` sets it."""
    decoder_width: Count | None = None
    """Decoder width. It is None in a model that was imported as an encoder alone."""

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.network != "hybrid":
            return self
        size = self.encoder.token_size
        if self.decoder_width and self.decoder_width < size:
            raise ValueError(f"decoder_width halves at every level, so it must be at least {size}")
        if self.crop != "auto" and any(side % size for side in self.crop):
            raise ValueError(f"each side of crop must be a multiple of the token size, {size}")
        return self


class HySparKConfig(HySparKModel, PlannedRunConfig):
    kept_with_model = HySparKModel

    decoder_width: Count = 768
    """Decoder width of the hybrid network, at its coarsest stage. It halves at each finer one."""
    mask_ratio: Annotated[float, Field(gt=0, lt=1)] = 0.75
    """Mask ratio: the fraction of the tokens of each training patch (`crop`) that is masked."""


CONFIG = HySparKConfig
