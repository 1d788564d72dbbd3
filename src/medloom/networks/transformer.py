"""A plain pre-norm transformer on the tokens of a 3D grid."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from medloom.networks.attention import attend
from medloom.networks.recomputing import Recomputable


def position_table(grid: Sequence[int], width: int, like: Tensor) -> Tensor:
    """Fixed sine and cosine codes of a grid's places, in row-major order: (places, width)."""
    device, dtype = like.device, torch.promote_types(like.dtype, torch.float32)
    steps = torch.arange(width // 6, device=device, dtype=dtype) / (width // 6)
    places = torch.cartesian_prod(*(torch.arange(side, device=device) for side in grid))
    angles = places[..., None] * 10000**-steps  # (places, 3, width / 6)
    return torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(1)


class TransformerBlock(Recomputable):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix_heads = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.widen = nn.Linear(width, 4 * width)
        self.narrow = nn.Linear(4 * width, width)
        for layer in (self.qkv, self.mix_heads, self.widen, self.narrow):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, tokens: Tensor) -> Tensor:  # (B, T, D)
        qkv = self.qkv(self.attention_norm(tokens))
        q, k, v = rearrange(qkv, "b t (part h d) -> part b h t d", part=3, h=self.heads)
        attended = rearrange(attend(q, k, v), "b h t d -> b t (h d)")
        tokens = tokens + self.mix_heads(attended)
        return tokens + self.narrow(F.gelu(self.widen(self.mlp_norm(tokens))))


class Transformer(nn.Module):
    def __init__(self, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(TransformerBlock(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(self.blocks(tokens))
