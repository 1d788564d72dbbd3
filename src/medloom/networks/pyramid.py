"""A 2D segmenter on any image encoder, with a feature pyramid decoder."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.networks.encoders.image import ImageEncoder
from medloom.networks.heads import Segmenter, as_images, as_slices
from medloom.networks.ops.convolutions import Pointwise, use_matrix_products
from medloom.networks.readout import BlockReadout, PyramidReadout, Readout
from medloom.networks.settings import PYRAMID_STRIDE

FEATURE_MAPS = 4
WIDTHS = (8, 16, 32, 64)
"""The decoder's channels, from the image's resolution down to an eighth of it."""


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, padding=1), nn.ReLU(inplace=True))


def _resized(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    return maps if maps.shape[2:] == size else F.interpolate(maps, size, mode="bilinear")


class PyramidDecoder(nn.Module):
    """Merges the maps as in a feature pyramid network (Lin et al., 2017, arXiv:1612.03144).

    An encoder's maps are too coarse for a border, so convolutions of the image add the detail.
    """

    def __init__(self, map_widths: tuple[int, ...], channels: int) -> None:
        super().__init__()
        *fine, width = WIDTHS
        self.projections = nn.ModuleList(nn.Linear(inputs, width) for inputs in map_widths)
        self.merge = _conv(width, width)
        strides = (1, *[2] * len(fine[1:]))
        self.details = nn.ModuleList(map(_conv, (channels, *fine), fine, strides))
        self.narrowings = nn.ModuleList(map(nn.Linear, WIDTHS[1:], fine))
        self.mixes = nn.ModuleList(map(_conv, fine, fine))
        use_matrix_products(self)

    def forward(self, maps: list[Tensor], images: Tensor) -> list[Tensor]:
        """Returns features with the channels of `WIDTHS`, from fine to coarse."""
        projected = [
            projection(F.layer_norm(level.movedim(1, -1), level.shape[1:2])).movedim(-1, 1)
            for projection, level in zip(self.projections, maps, strict=True)
        ]
        x = projected.pop()
        for level in reversed(projected):
            x = level + _resized(x, level.shape[2:])
        coarsest = tuple(-(-side // PYRAMID_STRIDE) for side in images.shape[2:])
        outputs = [self.merge(_resized(x / len(maps) ** 0.5, coarsest))]
        details = [images := detail(images) for detail in self.details]
        for detail, narrow, mix in reversed(
            [*zip(details, self.narrowings, self.mixes, strict=True)]
        ):
            x = narrow(outputs[0].movedim(1, -1)).movedim(-1, 1)
            x = _resized(x, detail.shape[2:])
            outputs.insert(0, x + mix(x + detail))
        return outputs


class PyramidSegmenter(Segmenter):
    """The encoder sees each patch resized to its square input, and the decoder sees it as it is."""

    readout: Readout
    needs_input = True
    """Whether it needs the input as well as the encoder's features."""

    def __init__(self, encoder: ImageEncoder, channels: int, classes: int, scales: int) -> None:
        super().__init__()
        self.encoder, self.size = encoder.module, encoder.size
        self.readout = (
            BlockReadout(encoder, FEATURE_MAPS, pooled=False)
            if encoder.transformer
            else PyramidReadout(encoder, FEATURE_MAPS)
        )
        self.decoder = PyramidDecoder(self.readout.widths, channels)
        self.heads = nn.ModuleList(Pointwise(width, classes) for width in WIDTHS[:scales])

    def encoder_input(self, volumes: Tensor) -> Tensor:
        return _resized(as_images(volumes), (self.size, self.size))

    def decode(self, volumes: Tensor, cached: Sequence[Tensor] = ()) -> list[Tensor]:
        maps = self.readout.finish([*cached] or self.readout.start(self.encoder_input(volumes)))
        images = as_images(volumes).contiguous(memory_format=torch.channels_last)
        return [*map(as_slices, self.decoder(maps, images))]

    def forward(self, inputs: Tensor) -> Tensor:
        """Takes (B, C, H, W) images, and also (B, C, W, H, 1) volumes of one slice."""
        if inputs.ndim == 4:
            return as_images(super().forward(as_slices(inputs)))
        return super().forward(inputs)
