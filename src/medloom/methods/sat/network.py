"""SAT's network (Zhao et al., 2025, arXiv:2312.17183).

A U-Net embeds each voxel, and a transformer decoder turns each prompt into a vector of the same
size. Their dot product is the logit.
"""

import math
from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from medloom.methods.sat.settings import DecoderSettings, SatModel
from medloom.methods.sat.text_encoder import TermEncoder, token_projection
from medloom.networks.encoders.plain_unet import PlainDecoder, sat_encoder
from medloom.networks.heads import isotropic_decoder, mlp
from medloom.networks.settings import PlainUNetSettings
from medloom.tasks.prompted_segmentation.model import PromptedSegmenter


class Sat(TermEncoder, PromptedSegmenter):
    def __init__(self, settings: SatModel) -> None:
        super().__init__(settings)
        unet, decoder = settings.unet, settings.decoder
        width = decoder.width or settings.width
        self.encoder = sat_encoder(unet)
        self.decoder = ResidualDecoder(unet) if unet.residual else PlainDecoder(unet)
        self.fused_levels = len(decoder.mask_heads) if decoder.fusion else 1
        self.token_projection = token_projection(unet, width)
        self.query_decoder = QueryDecoder(width, decoder)
        self.mask_heads = nn.ModuleList(
            mlp(width, hidden, channels, decoder.last_gelu)
            for hidden, channels in zip(decoder.mask_heads, unet.widths, strict=False)
        )
        self.query_projection = (
            mlp(settings.width, width, width) if decoder.width else nn.Identity()
        )

    def tokens(self, levels: list[Tensor]) -> Tensor:
        """Pools all the encoder's levels into (B, X, Y, Z, D) tokens on the coarsest grid."""
        pooled = [_block_means(x, levels[-1].shape[2:]) for x in levels]
        return self.token_projection(torch.cat(pooled, dim=-1))

    def vectors_and_features(
        self, volumes: Tensor, queries: Tensor, levels: int = 1
    ) -> list[tuple[Tensor, Tensor]]:
        skips = self.encoder(volumes)
        decoded = self.query_decoder(self.query_projection(queries), self.tokens(skips))
        pairs = zip(self.mask_heads[:levels], self.decoder(skips), strict=False)
        return [(head(decoded), features) for head, features in pairs]


class ResidualDecoder(nn.Module):
    def __init__(self, settings: PlainUNetSettings) -> None:
        super().__init__()
        self.levels, _ = isotropic_decoder(settings)

    def forward(self, skips: list[Tensor]) -> list[Tensor]:
        x = skips.pop()
        return [x := level(x, skips.pop()) for level in reversed(self.levels)][::-1]


def _block_means(features: Tensor, grid: Sequence[int]) -> Tensor:
    """Average-pools to channels last, by axis: on a CPU, `avg_pool3d` is several times slower."""
    x = features.movedim(1, -1)
    for axis, side in enumerate(grid, start=1):
        x = x.unflatten(axis, (side, -1)).mean(axis + 1)
    return x


def position_table(grid: Sequence[int], width: int, like: Tensor) -> Tensor:
    """Returns (positions, width) embeddings in row-major order: interleaved sines and cosines."""
    per_axis, dtype = 2 * math.ceil(width / 6), torch.promote_types(like.dtype, torch.float32)
    frequencies = 10000 ** -(
        torch.arange(0, per_axis, 2, device=like.device, dtype=dtype) / per_axis
    )
    positions = torch.cartesian_prod(*(torch.arange(side, device=like.device) for side in grid))
    angles = positions[..., None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :width]


class QueryLayer(nn.Module):
    """Each prompt attends to the scan's tokens. Prompts never attend to each other."""

    def __init__(self, width: int, settings: DecoderSettings) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(
            width, settings.heads, settings.dropout, batch_first=True
        )
        self.mlp_norm = nn.LayerNorm(width)
        self.widen = nn.Linear(width, settings.mlp_width)
        self.narrow = nn.Linear(settings.mlp_width, width)
        self.drop = nn.Dropout(settings.dropout)

    def forward(self, queries: Tensor, keys: Tensor, tokens: Tensor) -> Tensor:
        attended, _ = self.attention(self.attention_norm(queries), keys, tokens, need_weights=False)
        queries = queries + self.drop(attended)
        hidden = self.drop(self.widen(self.mlp_norm(queries)).relu())
        return queries + self.drop(self.narrow(hidden))


class QueryDecoder(nn.Module):
    def __init__(self, width: int, settings: DecoderSettings) -> None:
        super().__init__()
        layer = QueryLayer(width, settings)
        self.layers = nn.ModuleList(deepcopy(layer) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, queries: Tensor, tokens: Tensor) -> Tensor:
        """Refines (B, N, D) queries with (B, X, Y, Z, D) tokens."""
        *grid, width = tokens.shape[1:]
        tokens = tokens.flatten(1, 3)
        keys = tokens + position_table(grid, width, tokens)
        for layer in self.layers:
            queries = layer(queries, keys, tokens)
        return self.norm(queries)
