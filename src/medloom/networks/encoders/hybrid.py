"""HySparK's encoder: a MedNeXt-style CNN (Roy et al., 2023) under a small transformer."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from medloom.core.settings import Tree
from medloom.networks.encoders.base import Encoder, halving_strides
from medloom.networks.encoders.sparse import VisiblePatches
from medloom.networks.ops.attention import attend
from medloom.networks.ops.checkpointing import Checkpointable
from medloom.networks.ops.convolutions import Conv
from medloom.networks.settings import HybridEncoderSettings


def _convolve(conv: Conv, x: Tensor, visible: VisiblePatches | None) -> Tensor:
    """The only place where a voxel meets its neighbours, so the only one that masking changes."""
    return conv(x) if visible is None else conv(visible.with_halo(x), pad=False)


class ChannelMixer(nn.Module):
    """Norm and a two-layer perceptron on each voxel by itself."""

    def __init__(self, inputs: int, outputs: int, expansion: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(inputs, eps=1e-6)
        self.widen = nn.Linear(inputs, expansion * inputs)
        self.narrow = nn.Linear(expansion * inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.narrow(F.gelu(self.widen(self.norm(x.movedim(1, -1))))).movedim(-1, 1)


class Block(Checkpointable):
    def __init__(self, width: int, expansion: int) -> None:
        super().__init__()
        self.depthwise = Conv(width, width, groups=width)
        self.mixer = ChannelMixer(width, width, expansion)

    def forward(self, x: Tensor, visible: VisiblePatches | None = None) -> Tensor:
        return x + self.mixer(_convolve(self.depthwise, x, visible))


class HybridNet(nn.Module):
    def __init__(self, channels: int, settings: HybridEncoderSettings) -> None:
        super().__init__()
        widths = settings.widths
        self.stem = Conv(channels, widths[0])
        self.levels = nn.ModuleList(
            nn.ModuleList(Block(width, expansion) for _ in range(blocks))
            for width, blocks, expansion in zip(
                widths, settings.blocks, settings.expansions, strict=True
            )
        )
        self.widenings = nn.ModuleList(map(Conv, widths[:-1], widths[1:]))
        self.transformer = Transformer(widths[-1], settings.transformer_blocks, settings.heads)

    def forward(self, volumes: Tensor, visible: VisiblePatches | None = None) -> list[Tensor]:
        """Each level's features, fine to coarse, of (B, C, X, Y, Z) volumes.

        With `visible`, only those patches are computed, and the features are their blocks.
        """
        x = _convolve(self.stem, volumes if visible is None else visible.cut(volumes), visible)
        features = []
        for level, blocks in enumerate(self.levels):
            for block in blocks.children():
                x = block(x, visible)
            if level < len(self.widenings):
                features.append(_convolve(self.widenings[level], x, visible))  # type: ignore[arg-type]
                x = F.max_pool3d(features[-1], 2)
        return [*features, self._attend(x, visible)]

    def _attend(self, x: Tensor, visible: VisiblePatches | None) -> Tensor:
        width = x.shape[1]
        positions = position_table(visible.grid if visible else x.shape[2:], width, like=x)
        if visible:
            positions = positions[visible.shown]  # (B, K, D)
        voxels = rearrange(x, "n d i j k -> n i j k d")
        tokens = voxels.reshape(-1, positions.shape[-2], width) + positions
        return self.transformer(tokens).view(voxels.shape).movedim(-1, 1)


def position_table(grid: Sequence[int], width: int, like: Tensor) -> Tensor:
    """Fixed sine and cosine codes of a grid's places, in row-major order: (places, width)."""
    device, dtype = like.device, torch.promote_types(like.dtype, torch.float32)
    steps = torch.arange(width // 6, device=device, dtype=dtype) / (width // 6)
    places = torch.cartesian_prod(*(torch.arange(side, device=device) for side in grid))
    angles = places[..., None] * 10000**-steps  # (places, 3, width / 6)
    return torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(1)


class TransformerBlock(Checkpointable):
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


class HybridEncoder(Encoder[HybridEncoderSettings]):
    name, settings_key, settings_class = "hybrid", "encoder", HybridEncoderSettings
    default_decoder = "mednext"

    def build(self, settings: Tree, channels: int) -> nn.Module:
        return HybridNet(channels, self.settings)

    @property
    def widths(self) -> tuple[int, ...]:
        return self.settings.output_widths

    @property
    def strides(self) -> tuple[tuple[int, ...], ...]:
        return halving_strides(len(self.widths))
