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
    """The data decides which half is used."""

    encoder: HybridEncoderSettings = HybridEncoderSettings()
    """Sizes of the network for volumes, which is HySparK's encoder."""
    multi_label: bool | Auto = "auto"
    """Whether each label gets a probability of its own; `auto` follows the data."""


class ClassifyConfig(ClassifyModel, VolumeRunConfig, ImageRunConfig):
    kept_with_model = ClassifyModel

    kept_stages: Annotated[int, Field(ge=0)] = 0
    """First stages of a backbone from `--init timm:NAME` that stay as they are, to save time."""
    balance: Fraction = 1
    """1 learns as if all classes were equally common; 0 keeps their real shares."""


CONFIG = ClassifyConfig
