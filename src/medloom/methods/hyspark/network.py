"""The encoder sees the visible patches; a hierarchical decoder rebuilds the whole volume."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from medloom.networks.encoders.hybrid import HybridNet
from medloom.networks.encoders.sparse import VisiblePatches
from medloom.networks.ops.checkpointing import Checkpointable
from medloom.networks.ops.convolutions import Conv, Pointwise
from medloom.networks.ops.folding import fusing_is_faster, upsample_and_convolve
from medloom.networks.ops.norms import BatchNorm
from medloom.networks.settings import HybridEncoderSettings


class HySparK(nn.Module):
    def __init__(self, channels: int, encoder: HybridEncoderSettings, decoder_width: int) -> None:
        super().__init__()
        self.encoder = HybridNet(channels, encoder)
        # Coarse to fine. The finest features are left out: the published decoder never reads them.
        skipped = encoder.output_widths[:0:-1]
        widths = [decoder_width // 2**stage for stage in range(len(skipped) + 1)]
        self.skips = nn.ModuleList(
            Skip(inputs, widths[stage], coarsest=stage == 0) for stage, inputs in enumerate(skipped)
        )
        self.fusions = nn.ModuleList(DoubleConv(2 * width, width) for width in widths[1:-1])
        self.stages = nn.ModuleList(map(UpStage, widths[:-1], widths[1:]))
        self.to_voxels = _small_normal(Pointwise(widths[-1], channels))

    def forward(self, volumes: Tensor, visible: VisiblePatches) -> Tensor:
        """The reconstruction of (B, C, X, Y, Z) volumes from their visible patches."""
        coarsest, *finer = self.encoder(volumes, visible)[:0:-1]
        h = self.stages[0](self.skips[0](coarsest, visible))
        for stage, features in enumerate(finer, start=1):
            skip = self.skips[stage](features, visible)
            h = self.stages[stage](self.fusions[stage - 1](torch.cat([h, skip], dim=1)))
        return self.to_voxels(h)


class Skip(nn.Module):
    """Fills the hidden voxels of one level with a learned vector, for the decoder."""

    def __init__(self, inputs: int, outputs: int, coarsest: bool) -> None:
        super().__init__()
        token = nn.init.trunc_normal_(torch.empty(inputs), std=0.02, a=-0.02, b=0.02)
        self.mask_token = nn.Parameter(token)
        self.project: nn.Module
        if coarsest:
            self.project = nn.Identity() if inputs == outputs else Pointwise(inputs, outputs)
        else:
            self.project = Conv(inputs, outputs)

    def forward(self, blocks: Tensor, visible: VisiblePatches) -> Tensor:
        return self.project(visible.paste(blocks, self.mask_token))


class DoubleConv(Checkpointable):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first = _small_normal(Conv(inputs, outputs))
        self.first_norm = BatchNorm(outputs)
        self.second = _small_normal(Conv(outputs, outputs))
        self.second_norm = BatchNorm(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.after_first(self.first(x))

    def after_first(self, x: Tensor) -> Tensor:
        return self.second_norm(self.second(self.first_norm(x).relu_())).relu_()


class UpStage(DoubleConv):
    """Doubles the grid, then convolves twice."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.up = nn.ConvTranspose3d(inputs, inputs, kernel_size=2, stride=2)
        assert self.up.bias is not None
        nn.init.kaiming_normal_(self.up.weight, mode="fan_out", nonlinearity="relu")
        nn.init.zeros_(self.up.bias)

    def forward(self, x: Tensor) -> Tensor:
        if not fusing_is_faster(x, self.up):
            return super().forward(self.up(x))
        return self.after_first(
            upsample_and_convolve(x, self.up, self.first.weight, self.first.bias)
        )


Layer = TypeVar("Layer", Conv, Pointwise)


def _small_normal(layer: Layer) -> Layer:
    assert layer.bias is not None
    nn.init.normal_(layer.weight, std=0.02)
    nn.init.zeros_(layer.bias)
    return layer
