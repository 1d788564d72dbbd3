"""HySparK's encoder, dense or sparse: a MedNeXt-style CNN (Roy et al., 2023) and a transformer."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor, nn

from medloom.core.settings import Tree
from medloom.networks.encoders.base import Checkpointable, Encoder
from medloom.networks.ops.attention import attend
from medloom.networks.ops.convolutions import Conv, initialised
from medloom.networks.settings import HybridEncoderSettings


class VisiblePatches:
    """Sparse storage of a masked batch's visible patches, so that masked voxels cost nothing.

    A patch here is the unit of masking (one token), not the training patch. B samples with K
    visible patches each form one tensor of N = B·K blocks, (N, C, b, b, b), whose side b halves at
    each level. Pooling and all per-voxel layers work on it unchanged.
    """

    def __init__(self, indices: Tensor, grid: tuple[int, int, int]) -> None:
        """`indices` is (B, K): the row-major index in `grid` of each sample's visible patches."""
        self.indices = indices
        self.grid = grid
        samples = torch.arange(len(indices), device=indices.device)[:, None].expand_as(indices)
        x, y, z = indices // (grid[1] * grid[2]), indices // grid[2] % grid[1], indices % grid[2]
        self._coordinates = (samples.flatten(), x.flatten(), y.flatten(), z.flatten())
        self._halo_rows: dict[int, Tensor] = {}

    def mask(self) -> Tensor:
        """Returns a (B, x, y, z) mask that is true where a patch is visible."""
        mask = torch.zeros(
            len(self.indices), *self.grid, dtype=torch.bool, device=self.indices.device
        )
        mask[self._coordinates] = True
        return mask

    def cut(self, volumes: Tensor) -> Tensor:
        """Extracts the visible blocks, (N, C, b, b, b), from (B, C, X, Y, Z) volumes."""
        side = volumes.shape[2] // self.grid[0]
        patches = rearrange(
            volumes, "b c (x i) (y j) (z k) -> b x y z i j k c", i=side, j=side, k=side
        )
        return patches[self._coordinates].movedim(-1, 1)

    def paste(self, blocks: Tensor, fill: Tensor) -> Tensor:
        """Scatters blocks into dense volumes, with the (C,) vector `fill` at every masked voxel."""
        blocks = blocks.movedim(1, -1)
        patches = fill.to(blocks.dtype).expand(len(self.indices), *self.grid, *blocks.shape[1:])
        patches = patches.index_put(self._coordinates, blocks)
        return rearrange(patches, "b x y z i j k c -> b (x i) (y j) (z k) c").movedim(-1, 1)

    def with_halo(self, blocks: Tensor) -> Tensor:
        """Pads each block by one voxel: with its visible neighbours' values, and 0 elsewhere."""
        count, channels, side = blocks.shape[:3]
        rows = F.pad(rearrange(blocks, "n c i j k -> (n i j k) c"), (0, 0, 0, 1))
        if side not in self._halo_rows:
            self._halo_rows[side] = self._halo_indices(count, side)
        padded = rows.index_select(0, self._halo_rows[side])
        return padded.view(count, side + 2, side + 2, side + 2, channels).movedim(-1, 1)

    def _halo_indices(self, count: int, side: int) -> Tensor:
        """Returns the row that holds each voxel of each padded block. The last row is zeros."""
        zero_row = count * side**3
        rows = torch.arange(zero_row + 1, device=self.indices.device)
        volumes = self.paste(rows[:-1].view(count, 1, side, side, side), fill=rows[-1:])
        windows = F.pad(volumes[:, 0], (1,) * 6, value=zero_row)
        for axis in (1, 2, 3):
            windows = windows.unfold(axis, side + 2, side)
        return windows[self._coordinates].flatten()


def to_voxels(mask: Tensor, size: int | Sequence[int]) -> Tensor:
    """Upsamples one value per patch, (B, x, y, z), to one per voxel, (B, 1, X, Y, Z)."""
    i, j, k = (size,) * 3 if isinstance(size, int) else size
    return repeat(mask, "b x y z -> b 1 (x i) (y j) (z k)", i=i, j=j, k=k)


def _convolve(conv: Conv, x: Tensor, visible: VisiblePatches | None) -> Tensor:
    """This is the only operation across neighbouring voxels, so masking changes nothing else."""
    return conv(x) if visible is None else conv(visible.with_halo(x), pad=False)


class ChannelMixer(nn.Module):
    """Layer norm and a two-layer MLP, applied to each voxel."""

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
        width, depth = widths[-1], settings.transformer_blocks
        layers = nn.Sequential(*(TransformerBlock(width, settings.heads) for _ in range(depth)))
        self.transformer = nn.Sequential(OrderedDict(blocks=layers, norm=nn.LayerNorm(width)))

    def forward(self, volumes: Tensor, visible: VisiblePatches | None = None) -> list[Tensor]:
        """Returns the feature maps of (B, C, X, Y, Z) volumes, from fine to coarse.

        With `visible`, only the unmasked patches are computed, and they are returned as blocks.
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
            positions = positions[visible.indices]  # (B, K, D)
        voxels = rearrange(x, "n d i j k -> n i j k d")
        tokens = voxels.reshape(-1, positions.shape[-2], width) + positions
        return self.transformer(tokens).view(voxels.shape).movedim(-1, 1)


def position_table(grid: Sequence[int], width: int, like: Tensor) -> Tensor:
    """Returns a grid's sinusoidal position embeddings, (positions, width), in row-major order."""
    device, dtype = like.device, torch.promote_types(like.dtype, torch.float32)
    steps = torch.arange(width // 6, device=device, dtype=dtype) / (width // 6)
    positions = torch.cartesian_prod(*(torch.arange(side, device=device) for side in grid))
    angles = positions[..., None] * 10000**-steps  # (positions, 3, width / 6)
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
            initialised(layer, nn.init.xavier_uniform_)

    def forward(self, tokens: Tensor) -> Tensor:  # (B, T, D)
        qkv = self.qkv(self.attention_norm(tokens))
        q, k, v = rearrange(qkv, "b t (part h d) -> part b h t d", part=3, h=self.heads)
        attended = rearrange(attend(q, k, v), "b h t d -> b t (h d)")
        tokens = tokens + self.mix_heads(attended)
        return tokens + self.narrow(F.gelu(self.widen(self.mlp_norm(tokens))))


class HybridEncoder(Encoder[HybridEncoderSettings]):
    name, settings_key, settings_class = "hybrid", "encoder", HybridEncoderSettings
    default_decoder = "mednext"
    module: HybridNet

    def build(self, settings: Tree, channels: int) -> nn.Module:
        return HybridNet(channels, self.settings)

    @property
    def widths(self) -> tuple[int, ...]:
        return self.settings.output_widths

    def stages(self) -> list[list[nn.Parameter]]:
        net = self.module
        levels = zip(net.levels, [*net.widenings, net.transformer], strict=True)
        return [[*net.stem.parameters()], *([*a.parameters(), *b.parameters()] for a, b in levels)]
