"""The encoder of a residual U-Net, after nnU-Net (Isensee et al., 2021)."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.core.settings import Shape, Tree, resolved
from medloom.networks.encoders.base import Checkpointable, Encoder
from medloom.networks.ops.convolutions import Conv
from medloom.networks.ops.norms import InstanceNorm
from medloom.networks.settings import UNetSettings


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


class ResidualNet(nn.Module):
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


class ResidualUNetEncoder(Encoder[UNetSettings]):
    name, settings_key, settings_class = "unet", "unet", UNetSettings
    default_decoder = "unet"
    module: ResidualNet

    def build(self, settings: Tree, channels: int) -> nn.Module:
        return ResidualNet(channels, self.settings)

    @property
    def widths(self) -> tuple[int, ...]:
        return self.settings.used_widths

    @property
    def strides(self) -> tuple[tuple[int, ...], ...]:
        totals = np.cumprod([(1, 1, 1), *resolved(self.settings.strides)], axis=0)
        return tuple(map(tuple, totals.tolist()))

    def stages(self) -> list[list[nn.Parameter]]:
        return [[*part.parameters()] for part in (self.module.stem, *self.module.levels)]
