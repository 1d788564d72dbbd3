"""A segmentation network: an encoder, a decoder, and a linear layer on each voxel."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from medloom.networks.encoders.base import Encoder
from medloom.networks.heads.decoders import Decoder, mednext_decoder, unet_decoder
from medloom.networks.ops.convolutions import Pointwise

DECODERS: dict[str | None, Callable[[Encoder[Any]], Decoder]] = {
    "unet": unet_decoder,
    "mednext": mednext_decoder,
}


class Segmenter(nn.Module, ABC):
    """Gives features on the input's grid, and then applies a head that is linear in them.

    Because the head is linear, sliding windows can be blended and resampled before it, so the
    memory of a prediction does not grow with the number of classes.
    """

    heads: nn.ModuleList
    """One `Pointwise` layer for each scale of deep supervision. The first gives the result."""

    @abstractmethod
    def decode(self, volumes: Tensor) -> list[Tensor]:
        """Returns the decoder's features of (B, C, X, Y, Z) volumes, from fine to coarse."""

    def logits_by_scale(self, volumes: Tensor) -> list[Tensor]:
        return [head(x) for head, x in zip(self.heads, self.decode(volumes), strict=False)]

    def forward(self, volumes: Tensor) -> Tensor:
        """Returns (B, classes, X, Y, Z) logits. Class 0 is the background."""
        return self.heads[0](self.decode(volumes)[0])


class EncoderDecoder(Segmenter):
    def __init__(
        self, encoder: Encoder[Any], classes: int, scales: int, spatial_dims: int = 3
    ) -> None:
        super().__init__()
        self.encoder, self._feature_maps = encoder.module, encoder.feature_maps
        self.decoder, widths = DECODERS[encoder.default_decoder](encoder)
        self.heads = nn.ModuleList(Pointwise(width, classes) for width in widths[:scales])
        self.stride, self.spatial_dims = encoder.strides[-1], spatial_dims

    def decode(self, volumes: Tensor) -> list[Tensor]:
        *skips, x = self._feature_maps(volumes)
        pairs = list(zip(self.decoder, skips, strict=True))
        return [x := stage(x, skip) for stage, skip in reversed(pairs)][::-1]

    def forward(self, inputs: Tensor) -> Tensor:
        """Returns logits on the grid of the input, whose size need not be a multiple of the stride.

        A 2D network takes (B, C, H, W) images, and also (B, C, W, H, 1) volumes of one slice.
        """
        if inputs.ndim == 4 and self.spatial_dims == 2:
            return self.forward(inputs.mT[..., None])[..., 0].mT
        shape = inputs.shape[2:]
        x, y, z = (-side % stride for side, stride in zip(shape, self.stride, strict=True))
        if not (x or y or z):
            return super().forward(inputs)
        return super().forward(F.pad(inputs, (0, z, 0, y, 0, x)))[:, :, *map(slice, shape)]
