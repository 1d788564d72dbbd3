"""The encoder of a residual U-Net, after nnU-Net (Isensee et al., 2021)."""

from functools import partial, reduce

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.core.settings import Shape, Tree, resolved
from medloom.networks.encoders.base import Checkpointable, Encoder
from medloom.networks.encoders.hybrid import to_voxels
from medloom.networks.ops.convolutions import Conv, StandardisedConv, initialised
from medloom.networks.ops.norms import InstanceNorm
from medloom.networks.settings import UNetSettings

GAIN, BRANCH_GAIN = 1.6, 0.7
"""The first undoes a ReLU's loss of variance. A branch starts lower, to limit growth with depth."""


def conv_norm(
    inputs: int, outputs: int, kernel: Shape, stride: Shape, has_norm: bool, gain: float
) -> nn.Sequential:
    """Without instance norm, the weights are standardised, and start with this `gain`."""
    if not has_norm:
        return nn.Sequential(StandardisedConv(inputs, outputs, kernel, stride, gain))
    return nn.Sequential(
        Conv(inputs, outputs, kernel, stride, bias=False), InstanceNorm(outputs, affine=True)
    )


class Residual(Checkpointable):
    def __init__(self, width: int, kernel: Shape, has_norm: bool, convolutions: int = 1) -> None:
        super().__init__()
        layer = partial(conv_norm, width, width, kernel, (1, 1, 1), has_norm, BRANCH_GAIN)
        self.branch = layer()
        for _ in range(1, convolutions):
            self.branch.extend([nn.LeakyReLU(inplace=True), *layer()])
        if convolutions > 1:  # as in nnU-Net, a deep encoder's blocks start as the identity
            nn.init.zeros_(self.branch[-1].get_parameter("weight" if has_norm else "gain"))

    def forward(self, x: Tensor, visible: Tensor | None = None) -> Tensor:
        return F.leaky_relu(x + _run(self.branch, x, visible), inplace=True)


def visible_voxels(visible: Tensor, like: Tensor) -> Tensor:
    """Upsamples a (B, x, y, z) mask to the grid of a feature map, as (B, 1, X, Y, Z)."""
    return to_voxels(visible, np.floor_divide(like.shape[2:], visible.shape[1:]).tolist())


def _run(layer: nn.Module, x: Tensor, visible: Tensor | None) -> Tensor:
    """With `visible`, a convolution is sparse: masked voxels are 0 before it and after it."""
    if visible is None or isinstance(layer, nn.LeakyReLU):
        return layer(x)
    if isinstance(layer, nn.Sequential):
        return reduce(lambda x, part: _run(part, x, visible), layer, x)
    if isinstance(layer, Residual):
        return layer(x, visible)
    if isinstance(layer, InstanceNorm):
        return layer.over(x, visible_voxels(visible, x))
    y = layer(x)
    return y * visible_voxels(visible, y)


class ResidualNet(nn.Module):
    def __init__(self, channels: int, settings: UNetSettings) -> None:
        super().__init__()
        widths, kernels = settings.used_widths, resolved(settings.kernels)
        has_norm = settings.normalisation == "instance"
        # The stem is never standardised, since a filter with a mean of 0 cannot see brightness.
        self.stem = Conv(channels, widths[0], kernels[0], bias=not has_norm)
        norm = [InstanceNorm(widths[0], affine=True)] if has_norm else []
        if not has_norm:
            initialised(self.stem, partial(nn.init.kaiming_normal_, a=0.7))
        self.levels = nn.ModuleList([nn.Sequential(*norm, nn.LeakyReLU(inplace=True))])
        for level, stride in enumerate(resolved(settings.strides), start=1):
            down = conv_norm(
                widths[level - 1], widths[level], kernels[level], stride, has_norm, GAIN
            )
            self.levels.append(nn.Sequential(down, nn.LeakyReLU(inplace=True)))
        for level, layers in enumerate(self.levels):
            assert isinstance(layers, nn.Sequential)
            block = widths[level], kernels[level], has_norm, resolved(settings.block_convolutions)
            layers.extend(Residual(*block) for _ in range(settings.blocks_at(level)))

    def forward(self, volumes: Tensor, visible: Tensor | None = None) -> list[Tensor]:
        """`visible`, (B, x, y, z), marks the voxels of the coarsest level that are not masked."""
        x = volumes if visible is None else volumes * visible_voxels(visible, volumes)
        x = _run(self.stem, x, visible)
        return [x := _run(level, x, visible) for level in self.levels]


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
        stages = ([*part.parameters()] for part in (self.module.stem, *self.module.levels))
        return [*filter(None, stages)]  # the finest level may be an activation alone
