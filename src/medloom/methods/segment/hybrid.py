"""The network that HySparK fine-tunes: its encoder under a MedNeXt-style decoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.networks.encoders.hybrid import Block, ChannelMixer, HybridEncoder
from medloom.networks.ops.checkpointing import Checkpointable
from medloom.networks.ops.convolutions import Conv, Pointwise, channels_last
from medloom.networks.ops.norms import InstanceNorm
from medloom.networks.settings import HybridEncoderSettings
from medloom.tasks.segmenter import Segmenter


class HybridSegmenter(Segmenter):
    def __init__(
        self, channels: int, classes: int, settings: HybridEncoderSettings, outputs: int
    ) -> None:
        super().__init__()
        widths = settings.widths
        self.encoder = HybridEncoder(channels, settings)
        # As published, the stages take the encoder's expansions in reverse order.
        self.decoder = nn.ModuleList(map(Stage, widths[1:], widths, settings.expansions[:0:-1]))
        self.heads = nn.ModuleList(Pointwise(width, classes) for width in widths[:-1][:outputs])

    def decode(self, volumes: Tensor) -> list[Tensor]:
        *skips, x = self.encoder(volumes)
        pairs = list(zip(self.decoder, skips, strict=True))
        return [x := stage(x, skip) for stage, skip in reversed(pairs)][::-1]


class Stage(Checkpointable):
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
