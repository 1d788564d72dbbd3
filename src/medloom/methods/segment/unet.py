"""A residual U-Net, after nnU-Net (Isensee et al., 2021)."""

import torch.nn.functional as F
from torch import Tensor, nn

from medloom.core.settings import Shape, resolved
from medloom.methods.segment.settings import UNetSettings
from medloom.networks.ops.checkpointing import Checkpointable
from medloom.networks.ops.convolutions import Conv, Pointwise
from medloom.networks.ops.norms import InstanceNorm
from medloom.tasks.segmenter import Segmenter


def conv_norm(inputs: int, outputs: int, kernel: Shape, stride: Shape = (1, 1, 1)) -> nn.Sequential:
    return nn.Sequential(
        Conv(inputs, outputs, kernel, stride, bias=False), InstanceNorm(outputs, affine=True)
    )


class Residual(Checkpointable):
    def __init__(self, width: int, kernel: Shape) -> None:
        super().__init__()
        self.branch = conv_norm(width, width, kernel)

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(x + self.branch(x), inplace=True)


class UNetEncoder(nn.Module):
    def __init__(self, channels: int, settings: UNetSettings) -> None:
        super().__init__()
        widths, kernels = settings.used_widths, resolved(settings.kernels)
        self.stem = Conv(channels, widths[0], kernels[0], bias=False)
        self.levels = nn.ModuleList(
            [nn.Sequential(InstanceNorm(widths[0], affine=True), nn.LeakyReLU(inplace=True))]
        )
        for level, stride in enumerate(resolved(settings.strides), start=1):
            down = conv_norm(widths[level - 1], widths[level], kernels[level], stride)
            self.levels.append(nn.Sequential(down, nn.LeakyReLU(inplace=True)))
        for level, layers in enumerate(self.levels):
            assert isinstance(layers, nn.Sequential)
            blocks = settings.blocks if level else settings.finest_blocks
            layers.extend(Residual(widths[level], kernels[level]) for _ in range(blocks))

    def forward(self, volumes: Tensor) -> list[Tensor]:
        x = self.stem(volumes)
        return [x := level(x) for level in self.levels]


class UpStage(Checkpointable):
    def __init__(self, inputs: int, outputs: int, kernel: Shape, stride: Shape) -> None:
        super().__init__()
        self.up = nn.ConvTranspose3d(inputs, outputs, stride, stride)
        self.mix = Residual(outputs, kernel)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        # Adding the skip, where nnU-Net concatenates it, halves the work of the next convolution.
        return self.mix(self.up(x) + skip)


class UNet(Segmenter):
    def __init__(self, channels: int, classes: int, settings: UNetSettings, outputs: int) -> None:
        super().__init__()
        widths = settings.used_widths
        self.encoder = UNetEncoder(channels, settings)
        self.decoder = nn.ModuleList(
            map(UpStage, widths[1:], widths, resolved(settings.kernels), resolved(settings.strides))
        )
        self.heads = nn.ModuleList(Pointwise(width, classes) for width in widths[:-1][:outputs])

    def decode(self, volumes: Tensor) -> list[Tensor]:
        *skips, x = self.encoder(volumes)
        pairs = list(zip(self.decoder, skips, strict=True))
        return [x := stage(x, skip) for stage, skip in reversed(pairs)][::-1]
