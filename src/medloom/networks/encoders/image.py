"""What the 2D encoders of timm and of transformers have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from medloom.core.errors import UserError
from medloom.core.settings import Tree
from medloom.networks.encoders.base import Encoder
from medloom.networks.settings import BackboneSettings


class ImageEncoder(Encoder[BackboneSettings]):
    """Its module takes square images of `images.size`, and gives the pooled features."""

    settings_key, settings_class, input_keys = "backbone", BackboneSettings, ("images",)
    module: Any

    def __init__(self, settings: Tree, channels: int, module: nn.Module | None = None) -> None:
        self.size = settings["images"]["size"]
        super().__init__(settings, channels, module)

    @staticmethod
    @abstractmethod
    def truncated(backbone: BackboneSettings, blocks: int) -> BackboneSettings:
        """Returns the settings of a ViT with only its first blocks."""

    @property
    def pooled_width(self) -> int:
        return feature_width(self.module)

    @property
    def native_size(self) -> int:
        return 224

    def pooled(self, inputs: Tensor) -> Tensor:
        return self.module(inputs)

    def check_input(self, shape: Sequence[int]) -> None:
        # Many models need a minimum size or a multiple of their patch, and say so only when called.
        try:
            with torch.no_grad():
                self.module.eval()(torch.zeros(1, shape[0], self.size, self.size))
        except (AssertionError, RuntimeError):
            raise wrong_size(str(self), self.size, self.native_size) from None

    def __str__(self) -> str:
        return self.settings.name


def wrong_size(name: str, size: int, native: int) -> UserError:
    return UserError(f"{name} cannot take images of {size} pixels. Try --set images.size={native}.")


def feature_width(backbone: Any) -> int:
    return getattr(backbone, "head_hidden_size", None) or backbone.num_features
