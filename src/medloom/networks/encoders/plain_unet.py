"""SAT's U-Net: plain convolutions, with nnU-Net's layout."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.core.settings import Tree
from medloom.networks.encoders.base import Encoder, halving_strides
from medloom.networks.ops.checkpointing import Checkpointable
from medloom.networks.ops.convolutions import Conv, channels_last
from medloom.networks.ops.folding import fusing_is_faster, upsample_and_convolve
from medloom.networks.ops.norms import InstanceNorm, at_least_float32
from medloom.networks.settings import PlainUNetSettings

LARGE = 2**24
"""From this many values on, a prediction avoids copies: one published level takes 2 GB."""
SLAB = 32

Layer = TypeVar("Layer", Conv, nn.ConvTranspose3d)


def _spares_memory(features: Tensor) -> bool:
    return (
        not (torch.is_grad_enabled() or torch.compiler.is_exporting()) and features.numel() >= LARGE
    )


def _initialised(layer: Layer) -> Layer:
    assert layer.bias is not None
    nn.init.kaiming_normal_(layer.weight, a=0.01)
    nn.init.zeros_(layer.bias)
    return layer


class Block(Checkpointable):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = _initialised(Conv(inputs, outputs, stride=(stride, stride, stride)))
        self.norm = InstanceNorm(outputs, affine=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.activate(self.conv(x))

    def activate(self, y: Tensor) -> Tensor:
        y = self._normalised_in_place(y) if _spares_memory(y) else self.norm(y)
        return F.leaky_relu(y, inplace=True)

    def _normalised_in_place(self, y: Tensor) -> Tensor:
        planes = y.unbind(2)
        means = torch.stack([at_least_float32(own).mean((2, 3), True) for own in planes])
        mean = means.mean(0)  # (B, C, 1, 1)
        squares = torch.stack([(own - mean).square_().mean((2, 3), True) for own in planes])
        scale = self.norm.weight[:, None, None] * (squares.mean(0) + self.norm.eps).rsqrt()
        for own in planes:
            own.copy_(torch.addcmul(self.norm.bias[:, None, None], own - mean, scale))
        return y


def _blocks(inputs: int, outputs: int, count: int, stride: int = 1) -> nn.Sequential:
    later = (Block(outputs, outputs) for _ in range(count - 1))
    return nn.Sequential(Block(inputs, outputs, stride), *later)


class PlainNet(nn.Module):
    def __init__(self, settings: PlainUNetSettings) -> None:
        super().__init__()
        self.copies, widths = settings.copies, (settings.copies, *settings.widths)
        self.levels = nn.ModuleList(
            _blocks(widths[level], width, settings.blocks_at(level), stride=2 if level else 1)
            for level, width in enumerate(settings.widths)
        )

    def forward(self, volumes: Tensor) -> list[Tensor]:
        """Each level's features of (B, 1, X, Y, Z) volumes, fine to coarse."""
        x = volumes.expand(-1, self.copies, -1, -1, -1)
        return [x := level(x) for level in self.levels]


class UpStage(nn.Module):
    def __init__(self, inputs: int, outputs: int, blocks: int) -> None:
        super().__init__()
        self.up = _initialised(nn.ConvTranspose3d(inputs, outputs, 2, 2))
        self.blocks = _blocks(2 * outputs, outputs, blocks)

    def forward(self, x: Tensor, skips: list[Tensor]) -> Tensor:
        """Takes the last of `skips` out of the list, so that its memory is freed once used."""
        first, *later = self.blocks
        assert isinstance(first, Block)
        mix = self._mix_in_slabs if _spares_memory(skips[-1]) else self._mix
        x = first.activate(mix(x, skips.pop()))
        for block in later:
            x = block(x)
        return x

    def _mix(self, x: Tensor, skip: Tensor) -> Tensor:
        conv: Any = self.blocks.get_submodule("0.conv")
        if not fusing_is_faster(x, self.up):
            return conv(torch.cat([channels_last(self.up(x)), channels_last(skip)], dim=1))
        for_x, for_skip = conv.weight.chunk(2, dim=1)
        mixed = upsample_and_convolve(x, self.up, for_x, conv.bias)
        return mixed.add_(F.conv3d(channels_last(skip), channels_last(for_skip), padding=1))

    def _mix_in_slabs(self, x: Tensor, skip: Tensor) -> Tensor:
        mixed = torch.empty_like(skip)
        for start in range(0, skip.shape[2], SLAB):
            low, high = max(start - 2, 0), start + SLAB + 2
            slab = self._mix(x[:, :, low // 2 : high // 2], skip[:, :, low:high])
            mixed[:, :, start : start + SLAB] = slab[:, :, start - low :][:, :, :SLAB]
        return mixed


class PlainDecoder(nn.Module):
    def __init__(self, settings: PlainUNetSettings) -> None:
        super().__init__()
        widths: Sequence[int] = settings.widths
        self.levels = nn.ModuleList(
            UpStage(widths[level + 1], widths[level], settings.blocks_at(level))
            for level in range(len(widths) - 1)
        )

    def forward(self, skips: list[Tensor]) -> list[Tensor]:
        """Each level's features, fine to coarse. It empties the encoder's list."""
        x = skips.pop()
        return [x := level(x, skips) for level in reversed(self.levels)][::-1]


class PlainUNetEncoder(Encoder[PlainUNetSettings]):
    name, settings_key, settings_class = "plain_unet", "unet", PlainUNetSettings

    def build(self, settings: Tree, channels: int) -> nn.Module:
        return PlainNet(self.settings)

    @property
    def widths(self) -> tuple[int, ...]:
        return self.settings.widths

    @property
    def strides(self) -> tuple[tuple[int, ...], ...]:
        return halving_strides(len(self.widths))
