"""Segmentation decoders. Each is a list of stages, from fine to coarse.

A stage takes the coarser stage's output and a skip connection, and gives features on the skip's
grid.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.core.settings import Shape, resolved
from medloom.networks.encoders.base import Encoder
from medloom.networks.encoders.hybrid import Block, ChannelMixer
from medloom.networks.encoders.residual_unet import Residual
from medloom.networks.ops.checkpointing import Checkpointable
from medloom.networks.ops.convolutions import Conv, Pointwise, channels_last
from medloom.networks.ops.norms import InstanceNorm
from medloom.networks.settings import HybridEncoderSettings, UNetSettings

Decoder = tuple[nn.ModuleList, Sequence[int]]
"""The stages, and the channels of each one's output."""


def unet_decoder(encoder: Encoder[UNetSettings]) -> Decoder:
    widths, settings = encoder.widths, encoder.settings
    kernels, strides = resolved(settings.kernels), resolved(settings.strides)
    return nn.ModuleList(map(UNetStage, widths[1:], widths, kernels, strides)), widths[:-1]


def mednext_decoder(encoder: Encoder[HybridEncoderSettings]) -> Decoder:
    """Builds the MedNeXt-style decoder with which HySparK is fine-tuned."""
    # As published, the stages take the encoder's expansions in reverse order.
    widths, expansions = encoder.settings.widths, encoder.settings.expansions[:0:-1]
    return nn.ModuleList(map(MedNeXtStage, widths[1:], widths, expansions)), widths[:-1]


class UNetStage(Checkpointable):
    def __init__(self, inputs: int, outputs: int, kernel: Shape, stride: Shape) -> None:
        super().__init__()
        self.up = nn.ConvTranspose3d(inputs, outputs, stride, stride)
        self.mix = Residual(outputs, kernel)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        # Adding the skip, where nnU-Net concatenates it, halves the work of the next convolution.
        return self.mix(self.up(x) + skip)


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
        self.depthwise = nn.ConvTranspose3d(inputs, inputs, 3, stride=2, padding=1, groups=inputs)
        self.mixer = ChannelMixer(inputs, outputs, expansion=4)
        self.shortcut = nn.ConvTranspose3d(inputs, outputs, 1, stride=2)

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
