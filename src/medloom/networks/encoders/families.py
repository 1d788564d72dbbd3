"""The encoder families, by the name that a model folder stores."""

from typing import Any

from torch import nn

from medloom.io.model_folder import ModelInfo
from medloom.networks.encoders.base import Encoder
from medloom.networks.encoders.hybrid import HybridEncoder
from medloom.networks.encoders.image import ImageEncoder
from medloom.networks.encoders.plain_unet import PlainUNetEncoder, SatEncoder
from medloom.networks.encoders.residual_unet import ResidualUNetEncoder
from medloom.networks.encoders.timm import TimmEncoder
from medloom.networks.encoders.transformers import TransformersEncoder

IMAGE_ENCODERS: dict[str, type[ImageEncoder]] = {
    family.name: family for family in (TimmEncoder, TransformersEncoder)
}
"""The 2D families, by `backbone.library`."""
ENCODERS: dict[str, type[Encoder[Any]]] = {
    **IMAGE_ENCODERS,
    **{
        family.name: family
        for family in (HybridEncoder, ResidualUNetEncoder, PlainUNetEncoder, SatEncoder)
    },
}


def encoder_of(info: ModelInfo, network: nn.Module | None = None) -> Encoder[Any]:
    """Returns the encoder within `network` or, without one, a new encoder with random weights."""
    module = None if network is None else network.get_submodule("encoder")
    return ENCODERS[info.encoder](info.settings, info.channels, module)
