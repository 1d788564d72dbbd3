"""The interface that every encoder family offers, and gradient checkpointing of its blocks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from medloom.core.settings import Settings, Tree, check
from medloom.networks.encoders.transformer import Transformer

EncoderSettings = TypeVar("EncoderSettings", bound=Settings)


class Encoder(ABC, Generic[EncoderSettings]):
    """A handle on an encoder module.

    It does not wrap the module: a network registers `module` as its `encoder`, so tensor names are
    unchanged. Inputs are (B, C, H, W) images or (B, C, X, Y, Z) volumes.
    """

    name: ClassVar[str]
    """The family's name in a model folder."""
    settings_key: ClassVar[str]
    """The settings group that holds the family's sizes."""
    settings_class: type[EncoderSettings]
    input_keys: ClassVar[tuple[str, ...]] = ()
    """The settings groups that describe its input, which it needs under any preprocessor."""
    transfers_as: ClassVar[str | None] = None
    """The family that it is loaded as by methods that use `settings_key` for another encoder."""
    default_decoder: ClassVar[str | None] = None
    """The matching segmentation decoder, a key of `heads.DECODERS`."""

    def __init__(self, settings: Tree, channels: int, module: nn.Module | None = None) -> None:
        """Takes a model's `settings`. Without a `module`, it builds one with random weights."""
        self.settings = check(self.settings_class, settings[self.settings_key])
        self.module: Any = self.build(settings, channels) if module is None else module

    @abstractmethod
    def build(self, settings: Tree, channels: int) -> nn.Module: ...

    @property
    @abstractmethod
    def widths(self) -> tuple[int, ...]:
        """The channels of each feature map, from fine to coarse."""

    @property
    def strides(self) -> tuple[tuple[int, ...], ...]:
        """Each feature map's stride along each axis. An input must be a multiple of the last."""
        return tuple((2**level,) * 3 for level in range(len(self.widths)))

    @property
    def takes_single_slices(self) -> bool:
        """Whether a side of the input may be 1, whatever the strides."""
        return False

    @property
    def pooled_width(self) -> int:
        return sum(self.widths)

    def feature_maps(self, inputs: Tensor) -> list[Tensor]:
        return self.module(inputs)

    def pooled(self, inputs: Tensor) -> Tensor:
        """Returns (B, `pooled_width`) features: by default, the spatial means of all maps."""
        return torch.cat([level.mean((2, 3, 4)) for level in self.feature_maps(inputs)], dim=1)

    @property
    def transformer(self) -> Transformer | None:
        """Its parts, if it is a plain vision transformer."""
        return None

    def stages(self) -> list[list[nn.Parameter]]:
        """Returns the parameters of each block or level, from the input onwards."""
        return [[*self.module.parameters()]]

    def fitted_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Fits a model's weights to this encoder's input size."""
        return weights

    @classmethod
    def input_constraints(cls, settings: Tree) -> Tree:
        """Returns the preprocessing settings that a trained encoder requires."""
        return {}

    def check_input(self, shape: Sequence[int]) -> None:
        """Refuses a (C, ...) input shape that only a forward pass shows to be wrong."""

    def set_up_for_training(self, network: nn.Module, gradient_checkpointing: bool) -> None:
        """Prepares the whole `network` that holds this encoder, without changing its results."""
        if gradient_checkpointing:
            enable_gradient_checkpointing(network)

    def __str__(self) -> str:
        return self.name


class Checkpointable(nn.Module):
    """A block that, under gradient checkpointing, stores its input and recomputes the rest."""


def enable_gradient_checkpointing(network: nn.Module) -> None:
    for part in network.children():
        if isinstance(part, Checkpointable):
            part.forward = partial(checkpoint, part.forward, use_reentrant=False)
        else:
            enable_gradient_checkpointing(part)
