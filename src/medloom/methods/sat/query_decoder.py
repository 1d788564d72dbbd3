"""Each prompt looks at the scan's tokens. Prompts never see each other."""

import math
from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from medloom.methods.sat.settings import DecoderSettings


def position_table(grid: Sequence[int], width: int, like: Tensor) -> Tensor:
    """(places, width), in row-major order. Sines and cosines alternate, an axis after another."""
    each, dtype = 2 * math.ceil(width / 6), torch.promote_types(like.dtype, torch.float32)
    frequencies = 10000 ** -(torch.arange(0, each, 2, device=like.device, dtype=dtype) / each)
    places = torch.cartesian_prod(*(torch.arange(side, device=like.device) for side in grid))
    angles = places[..., None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :width]


class QueryLayer(nn.Module):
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
        seen, _ = self.attention(self.attention_norm(queries), keys, tokens, need_weights=False)
        queries = queries + self.drop(seen)
        hidden = self.drop(self.widen(self.mlp_norm(queries)).relu())
        return queries + self.drop(self.narrow(hidden))


class QueryDecoder(nn.Module):
    def __init__(self, width: int, settings: DecoderSettings) -> None:
        super().__init__()
        layer = QueryLayer(width, settings)
        self.layers = nn.ModuleList(deepcopy(layer) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, queries: Tensor, tokens: Tensor) -> Tensor:
        """(B, N, D) queries, given (B, X, Y, Z, D) tokens."""
        *grid, width = tokens.shape[1:]
        tokens = tokens.flatten(1, 3)
        keys = tokens + position_table(grid, width, tokens)
        for layer in self.layers:
            queries = layer(queries, keys, tokens)
        return self.norm(queries)
