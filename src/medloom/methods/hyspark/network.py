"""HySparK's network and loss: a sparse encoder, and a decoder that reconstructs the volume."""

from functools import partial

import numpy as np
import torch
from einops import reduce
from torch import Tensor, nn

from medloom.core.settings import Shape
from medloom.networks.encoders.base import Checkpointable
from medloom.networks.encoders.hybrid import HybridNet, VisiblePatches, to_voxels
from medloom.networks.ops.convolutions import (
    Conv,
    ConvTranspose,
    Pointwise,
    fusing_is_faster,
    initialised,
    upsample_and_convolve,
)
from medloom.networks.ops.norms import BatchNorm, at_least_float32
from medloom.networks.settings import HybridEncoderSettings

_NORMAL = partial(nn.init.normal_, std=0.02)
_KAIMING = partial(nn.init.kaiming_normal_, mode="fan_out", nonlinearity="relu")


class HySparK(nn.Module):
    def __init__(self, channels: int, encoder: HybridEncoderSettings, decoder_width: int) -> None:
        super().__init__()
        self.encoder = HybridNet(channels, encoder)
        # From coarse to fine, without the finest features, which the published decoder ignores.
        skipped = encoder.output_widths[:0:-1]
        widths = [decoder_width // 2**stage for stage in range(len(skipped) + 1)]
        self.skips = nn.ModuleList(
            Skip(inputs, widths[stage], coarsest=stage == 0) for stage, inputs in enumerate(skipped)
        )
        self.fusions = nn.ModuleList(DoubleConv(2 * width, width) for width in widths[1:-1])
        self.stages = nn.ModuleList(map(UpStage, widths[:-1], widths[1:]))
        self.to_voxels = initialised(Pointwise(widths[-1], channels), _NORMAL)

    def forward(self, volumes: Tensor, visible: VisiblePatches) -> Tensor:
        """Reconstructs (B, C, X, Y, Z) volumes from their visible tokens."""
        coarsest, *finer = self.encoder(volumes, visible)[:0:-1]
        h = self.stages[0](self.skips[0](coarsest, visible))
        for stage, features in enumerate(finer, start=1):
            skip = self.skips[stage](features, visible)
            h = self.stages[stage](self.fusions[stage - 1](torch.cat([h, skip], dim=1)))
        return self.to_voxels(h)


class Skip(nn.Module):
    """Fills the masked voxels of one level with a learned mask token, for the decoder."""

    def __init__(self, inputs: int, outputs: int, coarsest: bool) -> None:
        super().__init__()
        token = nn.init.trunc_normal_(torch.empty(inputs), std=0.02, a=-0.02, b=0.02)
        self.mask_token = nn.Parameter(token)
        layer = Pointwise if coarsest else Conv
        self.project = nn.Identity() if coarsest and inputs == outputs else layer(inputs, outputs)

    def forward(self, blocks: Tensor, visible: VisiblePatches) -> Tensor:
        return self.project(visible.paste(blocks, self.mask_token))


class DoubleConv(Checkpointable):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first = initialised(Conv(inputs, outputs), _NORMAL)
        self.first_norm = BatchNorm(outputs)
        self.second = initialised(Conv(outputs, outputs), _NORMAL)
        self.second_norm = BatchNorm(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.after_first(self.first(x))

    def after_first(self, x: Tensor) -> Tensor:
        return self.second_norm(self.second(self.first_norm(x).relu_())).relu_()


class UpStage(DoubleConv):
    """Upsamples by 2, and then convolves twice."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.up = initialised(ConvTranspose(inputs, inputs, kernel_size=2, stride=2), _KAIMING)

    def forward(self, x: Tensor) -> Tensor:
        if not fusing_is_faster(x, self.up):
            return super().forward(self.up(x))
        fused = upsample_and_convolve(x, self.up, self.first.weight, self.first.bias)
        return self.after_first(fused)


def token_statistics(
    volumes: Tensor, scored: Tensor, token_size: int | Shape
) -> tuple[Tensor, Tensor]:
    """Returns the mean and standard deviation of each token's scored voxels, as volumes."""

    def token_sums(values: Tensor) -> Tensor:
        sides = dict(zip("ijk", np.broadcast_to(token_size, 3).tolist(), strict=True))
        sums = reduce(values * scored, "b c (x i) (y j) (z k) -> b x y z", "sum", **sides)
        return to_voxels(sums, token_size)

    count = token_sums(volumes.new_ones(()).expand_as(volumes))
    mean = token_sums(volumes) / count.clamp(min=1)
    variance = token_sums((volumes - mean) ** 2) / (count - 1).clamp(min=1)  # unbiased
    return mean, (variance + 1e-6).sqrt()


def squared_error(
    reconstruction: Tensor, volumes: Tensor, scored: Tensor, token_size: int | Shape
) -> Tensor:
    """Sums the error against each token's standardised voxels, and averages over channels.

    `scored`, (B, 1, X, Y, Z), marks the voxels that are masked and are not padding.
    """
    mean, std = token_statistics(volumes, scored, token_size)
    error = (at_least_float32(reconstruction) - (volumes - mean) / std) * scored
    return error.square().sum() / volumes.shape[1]
