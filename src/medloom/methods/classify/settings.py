"""Settings of `classify`."""

from typing import Annotated

from pydantic import Field

from medloom.core.settings import Auto, Fraction
from medloom.methods.settings import (
    ImageModelSettings,
    ImageRunConfig,
    VolumeModelSettings,
    VolumeRunConfig,
)
from medloom.networks.settings import HybridEncoderSettings


class ClassifyModel(VolumeModelSettings, ImageModelSettings):
    """The data decides whether the 2D or the 3D settings are used."""

    encoder: HybridEncoderSettings = HybridEncoderSettings()
    """Sizes of the 3D network, which is HySparK's encoder."""
    multi_label: bool | Auto = "auto"
    """Multi-label classification (true) or multi-class (false). `auto` follows the data."""


class ClassifyConfig(ClassifyModel, VolumeRunConfig, ImageRunConfig):
    kept_with_model = ClassifyModel

    kept_stages: Annotated[int, Field(ge=0)] = 0
    """Frozen stages: how many first stages of an `--init timm:NAME` backbone, to save time."""
    balance: Fraction = 1
    """Class balancing by logit adjustment: 1 trains as if balanced, and 0 keeps the priors."""


CONFIG = ClassifyConfig
