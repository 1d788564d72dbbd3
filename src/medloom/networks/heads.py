"""The heads on an encoder: a segmentation network with its decoders, and a classifier.

A head relies only on the `Encoder` interface.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.core.autocast import full_precision
from medloom.core.settings import Shape, resolved
from medloom.io.volume import Array
from medloom.networks.encoders.base import Checkpointable, Encoder
from medloom.networks.encoders.hybrid import Block, ChannelMixer
from medloom.networks.encoders.residual_unet import Residual
from medloom.networks.ops.convolutions import (
    Conv,
    ConvTranspose,
    Pointwise,
    channels_last,
    repeat_single_slices,
)
from medloom.networks.ops.norms import InstanceNorm
from medloom.networks.readout import BlockReadout, PooledReadout
from medloom.networks.settings import HybridEncoderSettings, PlainUNetSettings, UNetSettings

Decoder = tuple[nn.ModuleList, Sequence[int]]
"""The stages from fine to coarse, and each one's output channels. A stage takes the coarser stage's
output and a skip connection, and gives features on the skip's grid."""


class Segmenter(nn.Module, ABC):
    """Gives features on the input's grid, and then applies a head that is linear in them.

    Because the head is linear, sliding windows can be blended and resampled before it, so the
    memory of a prediction does not grow with the number of classes.
    """

    heads: nn.ModuleList
    """One `Pointwise` layer for each scale of deep supervision. The first gives the result."""

    @abstractmethod
    def decode(self, volumes: Tensor, cached: Sequence[Tensor] = ()) -> list[Tensor]:
        """Returns the decoder's features of (B, C, X, Y, Z) volumes, from fine to coarse.

        A network with a `readout` can be given the cached output of its frozen layers.
        """

    def logits_by_scale(self, volumes: Tensor, cached: Sequence[Tensor] = ()) -> list[Tensor]:
        features = self.decode(volumes, cached)
        return [head(x) for head, x in zip(self.heads, features, strict=False)]

    def forward(self, volumes: Tensor) -> Tensor:
        """Returns (B, classes, X, Y, Z) logits. Class 0 is the background."""
        return self.heads[0](self.decode(volumes)[0])


def as_slices(images: Tensor) -> Tensor:
    """Turns (B, C, H, W) images into (B, C, W, H, 1) volumes, whose second axis points up."""
    return images.flip(2).mT[..., None]


def as_images(slices: Tensor) -> Tensor:
    return slices[..., 0].mT.flip(2)


class EncoderDecoder(Segmenter):
    def __init__(
        self, encoder: Encoder[Any], classes: int, scales: int, spatial_dims: int = 3
    ) -> None:
        super().__init__()
        self.encoder, self._feature_maps = encoder.module, encoder.feature_maps
        self.decoder, widths = DECODERS[encoder.default_decoder](encoder)
        self.heads = nn.ModuleList(Pointwise(width, classes) for width in widths[:scales])
        self.stride, self.spatial_dims = encoder.strides[-1], spatial_dims
        self._takes_single_slices = encoder.takes_single_slices

    def decode(self, volumes: Tensor, cached: Sequence[Tensor] = ()) -> list[Tensor]:
        *skips, x = self._feature_maps(volumes)
        pairs = list(zip(self.decoder, skips, strict=True))
        return [x := stage(x, skip) for stage, skip in reversed(pairs)][::-1]

    def forward(self, inputs: Tensor) -> Tensor:
        """Returns logits on the grid of the input, whose size need not be a multiple of the stride.

        A 2D network takes (B, C, H, W) images, and also (B, C, W, H, 1) volumes of one slice.
        """
        if inputs.ndim == 4 and self.spatial_dims == 2:
            return as_images(self.forward(as_slices(inputs)))
        shape = inputs.shape[2:]
        x, y, z = (
            0 if side == 1 and self._takes_single_slices else -side % stride
            for side, stride in zip(shape, self.stride, strict=True)
        )
        if not (x or y or z):
            return super().forward(inputs)
        return super().forward(F.pad(inputs, (0, z, 0, y, 0, x)))[:, :, *map(slice, shape)]


def unet_decoder(encoder: Encoder[UNetSettings]) -> Decoder:
    widths, settings = encoder.widths, encoder.settings
    kernels, strides = resolved(settings.kernels), resolved(settings.strides)
    stage = partial(UNetStage, has_norm=settings.normalisation == "instance")
    return nn.ModuleList(map(stage, widths[1:], widths, kernels, strides)), widths[:-1]


def isotropic_decoder(settings: PlainUNetSettings) -> Decoder:
    """Builds the residual U-Net's decoder for SAT's encoder, whose levels each halve all axes."""
    stage = partial(UNetStage, kernel=(3, 3, 3), stride=(2, 2, 2), has_norm=not settings.residual)
    stages = nn.ModuleList(map(stage, settings.widths[1:], settings.widths))
    if settings.residual:
        repeat_single_slices(stages)
    return stages, settings.widths[:-1]


def mednext_decoder(encoder: Encoder[HybridEncoderSettings]) -> Decoder:
    """Builds the MedNeXt-style decoder with which HySparK is fine-tuned."""
    # As published, the stages take the encoder's expansions in reverse order.
    widths, expansions = encoder.settings.widths, encoder.settings.expansions[:0:-1]
    return nn.ModuleList(map(MedNeXtStage, widths[1:], widths, expansions)), widths[:-1]


DECODERS: dict[str | None, Callable[[Encoder[Any]], Decoder]] = {
    "unet": unet_decoder,
    "mednext": mednext_decoder,
    "isotropic": lambda encoder: isotropic_decoder(encoder.settings),
}


class UNetStage(Checkpointable):
    def __init__(
        self, inputs: int, outputs: int, kernel: Shape, stride: Shape, has_norm: bool
    ) -> None:
        super().__init__()
        self.up = ConvTranspose(inputs, outputs, stride, stride)
        self.mix = Residual(outputs, kernel, has_norm)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        # Adding the skip, where nnU-Net concatenates it, halves the work of the next convolution.
        return self.mix(self.up.onto(x, skip) + skip)


class MedNeXtStage(Checkpointable):
    def __init__(self, inputs: int, outputs: int, expansion: int) -> None:
        super().__init__()
        self.refine = Block(inputs, expansion)
        self.up = Up(inputs, outputs)
        self.fusion = Fusion(inputs + outputs, outputs)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.fusion(torch.cat([self.refine(skip), self.up(x)], dim=1))


class Up(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.depthwise = ConvTranspose(inputs, inputs, 3, stride=2, padding=1, groups=inputs)
        self.mixer = ChannelMixer(inputs, outputs, expansion=4)
        self.shortcut = ConvTranspose(inputs, outputs, 1, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        # Both paths give a side of 2n − 1; the published network pads at the start.
        return channels_last(F.pad(self.mixer(self.depthwise(x)) + self.shortcut(x), (1, 0) * 3))


class Fusion(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first = Conv(inputs, outputs)
        self.second = Conv(outputs, outputs)
        self.shortcut = Pointwise(inputs, outputs)
        self.norm = InstanceNorm(outputs)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.second(F.leaky_relu(self.norm(self.first(x)), inplace=True))
        return F.leaky_relu(self.norm(branch) + self.norm(self.shortcut(x)), inplace=True)


class LinearHead(nn.Linear):
    """A linear layer on standardised features. Until `standardise`, they stay as they are."""

    mean: Tensor
    std: Tensor

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes)
        # A random head would first push a pretrained encoder the wrong way.
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))

    @torch.no_grad()
    def standardise(self, features: Array) -> None:
        """Fits `mean` and `std` to (N, width) features, without amplifying near-constant ones."""
        std = features.std(0)
        self.mean.copy_(torch.from_numpy(features.mean(0)))
        self.std.copy_(torch.from_numpy(std + (0.1 * std.mean() or 1)))

    def forward(self, features: Tensor) -> Tensor:
        # In half precision, cases with similar scores would tie.
        with full_precision(features.device):
            return super().forward((features - self.mean) / self.std)


class Classifier(nn.Module):
    """A linear head on an encoder's features, or on those of several blocks of a ViT."""

    needs_input = False
    """Whether it needs the input as well as the encoder's features."""

    def __init__(self, encoder: Encoder[Any], outputs: int, blocks: int = 0) -> None:
        super().__init__()
        self.encoder = encoder.module
        self.readout = (
            BlockReadout(encoder, blocks, pooled=True)
            if blocks and encoder.transformer
            else PooledReadout(encoder)
        )
        self.head = LinearHead(sum(self.readout.widths), outputs)

    def encoder_input(self, inputs: Tensor) -> Tensor:
        return inputs

    def features(self, inputs: Any, cached: Sequence[Tensor] = ()) -> Tensor:
        """`cached` is the output of the frozen layers, which replaces the inputs."""
        return torch.cat(self.readout.finish([*cached] or self.readout.start(inputs)), dim=1)

    def from_features(self, features: Tensor) -> Tensor:
        return self.head(features)

    def forward(self, inputs: Tensor) -> Tensor:
        """Returns (B, outputs) logits."""
        return self.from_features(self.features(inputs))


class Regressor(Classifier):
    """Its head predicts a standardised value, and it returns that in the target's own unit."""

    target_mean: Tensor
    target_std: Tensor

    def __init__(self, encoder: Encoder[Any], blocks: int) -> None:
        super().__init__(encoder, 1, blocks)
        self.register_buffer("target_mean", torch.zeros(()))
        self.register_buffer("target_std", torch.ones(()))

    def from_features(self, features: Tensor) -> Tensor:
        return self.head(features) * self.target_std + self.target_mean

    def value_of(self, features: Tensor) -> float:
        """Returns one case's value in double precision, where a large mean loses no digits."""
        return self.head(features[None]).item() * self.target_std.item() + self.target_mean.item()


def mlp(inputs: int, hidden: int, outputs: int, last_gelu: bool = True) -> nn.Sequential:
    last = nn.GELU() if last_gelu else nn.Identity()
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs), last)
