"""SAT (Zhao et al., 2025, arXiv:2312.17183).

A U-Net gives each voxel a vector, and a transformer turns each prompt into one of the same size.
"""

import torch
from torch import Tensor, nn

from medloom.methods.sat.query_decoder import QueryDecoder
from medloom.methods.sat.settings import SatModel
from medloom.methods.sat.text_encoder import ReadsTerms, token_projection
from medloom.networks.encoders.plain_unet import PlainDecoder, PlainNet
from medloom.networks.heads.linear import mlp
from medloom.tasks.prompted_segmentation.model import PromptedSegmenter


class Sat(ReadsTerms, PromptedSegmenter):
    def __init__(self, settings: SatModel) -> None:
        super().__init__(settings)
        unet, decoder, width = settings.unet, settings.decoder, settings.width
        self.encoder, self.decoder = PlainNet(unet), PlainDecoder(unet)
        self.token_projection = token_projection(unet, width)
        self.query_decoder = QueryDecoder(width, decoder)
        self.mask_heads = nn.ModuleList(
            mlp(width, hidden, channels, decoder.last_gelu)
            for hidden, channels in zip(decoder.mask_heads, unet.widths, strict=False)
        )

    def tokens(self, levels: list[Tensor]) -> Tensor:
        """(B, X, Y, Z, D) on the coarsest grid, from all the encoder's levels."""
        pooled = [_block_means(own, own.shape[2] // levels[-1].shape[2]) for own in levels]
        return self.token_projection(torch.cat(pooled, dim=-1))

    def vectors_and_features(
        self, volumes: Tensor, queries: Tensor, levels: int = 1
    ) -> list[tuple[Tensor, Tensor]]:
        skips = self.encoder(volumes)
        decoded = self.query_decoder(queries, self.tokens(skips))
        pairs = zip(self.mask_heads[:levels], self.decoder(skips), strict=False)
        return [(head(decoded), features) for head, features in pairs]


def _block_means(features: Tensor, side: int) -> Tensor:
    """With channels last. An axis at a time is several times faster than `avg_pool3d` on a CPU."""
    x = features.movedim(1, -1)
    for axis in (1, 2, 3):
        x = x.unflatten(axis, (-1, side)).mean(axis + 1)
    return x
