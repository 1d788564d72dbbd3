"""Settings of BYOL and SimSiam. The defaults are those of the published script."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from medloom.core.settings import Count, Fraction, Settings
from medloom.methods.settings import ImageRunConfig


class HeadSettings(Settings):
    hidden_width: Count = 4096
    """Hidden width of the projector."""
    predictor_width: Count = 4096
    """Hidden width of the predictor."""
    width: Count = 256
    """Projection dimension."""
    projector_layers: Annotated[int, Field(ge=2, le=3)] = 2
    """Projector depth in layers. The SimSiam paper uses 3."""


class ByolConfig(ImageRunConfig):
    heads: HeadSettings = HeadSettings()
    target_momentum: Fraction | None = 0.99
    """EMA momentum of BYOL's target network. `null` means no target network, which is SimSiam."""
    hidden_layer: str | None = None
    """Hidden layer: the backbone's module whose averaged output is projected, if not the last."""
    views_together: bool = False
    """Whether both views go in one batch, as in byol-pytorch, and so share batch statistics."""

    @model_validator(mode="after")
    def _check_batch(self) -> Self:
        if self.batch_size < 2:
            raise ValueError("batch_size must be 2 or more, because the heads have batch norm")
        return self


CONFIG = ByolConfig
