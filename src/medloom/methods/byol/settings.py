"""Settings of BYOL and SimSiam. The defaults are those of the published script."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from medloom.core.settings import Count, Fraction, Settings
from medloom.methods.settings import ImageRunConfig


class HeadSettings(Settings):
    hidden_width: Count = 4096
    """Of the projector's inner layers."""
    predictor_width: Count = 4096
    """Of the predictor's inner layer."""
    width: Count = 256
    """Of a projection."""
    projector_layers: Annotated[int, Field(ge=2, le=3)] = 2
    """3 is the SimSiam paper's projector."""


class ByolConfig(ImageRunConfig):
    heads: HeadSettings = HeadSettings()
    target_momentum: Fraction | None = 0.99
    """Share of its weights that BYOL's target keeps at each step. Without a target, SimSiam."""
    views_together: bool = False
    """Pass both views as one batch, as byol-pytorch does. They then share batch statistics."""

    @model_validator(mode="after")
    def _check_batch(self) -> Self:
        if self.batch_size < 2:
            raise ValueError("batch_size must be 2 or more, because the heads have batch norm")
        return self


CONFIG = ByolConfig
