"""SAT's U-Net: plain convolutions, with nnU-Net's layout."""

from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.core.settings import Tree
from medloom.networks.encoders.base import Checkpointable, Encoder
from medloom.networks.encoders.residual_unet import ResidualNet
from medloom.networks.ops.convolutions import (
    Conv,
    ConvTranspose,
    channels_last,
    fusing_is_faster,
    initialised,
    repeat_single_slices,
    upsample_and_convolve,
)
from medloom.networks.ops.norms import InstanceNorm, at_least_float32
from medloom.networks.settings import PlainUNetSettings

MIN_VALUES_TO_SAVE_MEMORY = 2**24
"""From this size on, inference avoids copies: one feature map of the published size is 2 GB.

That takes thousands of small operations, which would leave a CUDA GPU idle.
"""
SLAB_THICKNESS = 32
_KAIMING = partial(nn.init.kaiming_normal_, a=0.01)


def _saves_memory(features: Tensor) -> bool:
    is_inference = not (torch.is_grad_enabled() or torch.compiler.is_exporting())
    return is_inference and not features.is_cuda and features.numel() >= MIN_VALUES_TO_SAVE_MEMORY


class Block(Checkpointable):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = initialised(Conv(inputs, outputs, stride=(stride, stride, stride)), _KAIMING)
        self.norm = InstanceNorm(outputs, affine=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.activate(self.conv(x))

    def activate(self, y: Tensor) -> Tensor:
        y = self._normalised_in_place(y) if _saves_memory(y) else self.norm(y)
        return F.leaky_relu(y, inplace=True)

    def _normalised_in_place(self, y: Tensor) -> Tensor:
        planes = y.unbind(2)
        means = torch.stack([at_least_float32(plane).mean((2, 3), True) for plane in planes])
        mean = means.mean(0)  # (B, C, 1, 1)
        squares = torch.stack([(plane - mean).square_().mean((2, 3), True) for plane in planes])
        scale = self.norm.weight[:, None, None] * (squares.mean(0) + self.norm.eps).rsqrt()
        for plane in planes:
            plane.copy_(torch.addcmul(self.norm.bias[:, None, None], plane - mean, scale))
        return y


def _blocks(inputs: int, outputs: int, count: int, stride: int = 1) -> nn.Sequential:
    later = (Block(outputs, outputs) for _ in range(count - 1))
    return nn.Sequential(Block(inputs, outputs, stride), *later)


class PlainNet(nn.Module):
    def __init__(self, settings: PlainUNetSettings, channels: int = 1) -> None:
        super().__init__()
        self.copies = settings.copies if channels == 1 else channels
        widths = (self.copies, *settings.widths)
        self.levels = nn.ModuleList(
            _blocks(widths[level], width, settings.blocks_at(level), stride=2 if level else 1)
            for level, width in enumerate(settings.widths)
        )

    def forward(self, volumes: Tensor) -> list[Tensor]:
        """Returns the feature maps of (B, C, X, Y, Z) volumes, from fine to coarse."""
        x = volumes.expand(-1, self.copies, -1, -1, -1)
        return [x := level(x) for level in self.levels]


class UpStage(nn.Module):
    def __init__(self, inputs: int, outputs: int, blocks: int) -> None:
        super().__init__()
        self.up = initialised(ConvTranspose(inputs, outputs, 2, 2), _KAIMING)
        self.blocks = _blocks(2 * outputs, outputs, blocks)

    def forward(self, x: Tensor, skips: list[Tensor]) -> Tensor:
        """Pops the last of `skips`, so that its memory is freed as soon as it has been used."""
        first, *later = self.blocks
        assert isinstance(first, Block)
        mix = self._mix_in_slabs if _saves_memory(skips[-1]) else self._mix
        x = first.activate(mix(x, skips.pop()))
        for block in later:
            x = block(x)
        return x

    def _mix(self, x: Tensor, skip: Tensor) -> Tensor:
        conv: Any = self.blocks.get_submodule("0.conv")
        if not fusing_is_faster(x, self.up):
            return conv(torch.cat([channels_last(self.up(x)), channels_last(skip)], dim=1))
        x_weight, skip_weight = conv.weight.chunk(2, dim=1)
        mixed = upsample_and_convolve(x, self.up, x_weight, conv.bias)
        return mixed.add_(F.conv3d(channels_last(skip), channels_last(skip_weight), padding=1))

    def _mix_in_slabs(self, x: Tensor, skip: Tensor) -> Tensor:
        mixed = torch.empty_like(skip)
        for start in range(0, skip.shape[2], SLAB_THICKNESS):
            low, high = max(start - 2, 0), start + SLAB_THICKNESS + 2
            slab = self._mix(x[:, :, low // 2 : high // 2], skip[:, :, low:high])
            end = start + SLAB_THICKNESS
            mixed[:, :, start:end] = slab[:, :, start - low : end - low]
        return mixed


class PlainDecoder(nn.Module):
    def __init__(self, settings: PlainUNetSettings) -> None:
        super().__init__()
        widths = settings.widths
        self.levels = nn.ModuleList(
            UpStage(widths[level + 1], widths[level], settings.blocks_at(level))
            for level in range(len(widths) - 1)
        )

    def forward(self, skips: list[Tensor]) -> list[Tensor]:
        """Returns the feature maps from fine to coarse, and empties `skips`."""
        x = skips.pop()
        return [x := level(x, skips) for level in reversed(self.levels)][::-1]


def sat_encoder(settings: PlainUNetSettings, channels: int = 1) -> nn.Module:
    if not settings.residual:
        return PlainNet(settings, channels)
    repeat_single_slices(network := ResidualNet(channels, settings.as_residual()))
    return network


class PlainUNetEncoder(Encoder[PlainUNetSettings]):
    name, settings_key, settings_class = "plain_unet", "unet", PlainUNetSettings
    transfers_as: ClassVar[str | None] = "sat"

    def build(self, settings: Tree, channels: int) -> nn.Module:
        return sat_encoder(self.settings, channels)

    @property
    def widths(self) -> tuple[int, ...]:
        return self.settings.widths

    @property
    def takes_single_slices(self) -> bool:
        return self.settings.residual

    def stages(self) -> list[list[nn.Parameter]]:
        parts = [self.module.stem] if self.settings.residual else []
        return [*filter(None, ([*part.parameters()] for part in (*parts, *self.module.levels)))]


class SatEncoder(PlainUNetEncoder):
    """SAT's encoder in other methods. Their `unet` settings describe the residual U-Net."""

    name, settings_key, transfers_as, default_decoder = "sat", "sat_unet", None, "isotropic"
