"""The visible patches of a masked batch, held so that hidden voxels cost nothing.

B samples, each with K visible patches, are one tensor of N = B·K blocks: (N, C, b, b, b), where
the side b halves at each level. Whatever acts on single voxels, and pooling, works on it as it is.
"""

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor


class VisiblePatches:
    def __init__(self, shown: Tensor, grid: tuple[int, int, int]) -> None:
        """`shown` is (B, K): each sample's visible patches, numbered row-major in `grid`."""
        self.shown = shown
        self.grid = grid
        samples = torch.arange(len(shown), device=shown.device)[:, None].expand_as(shown)
        x, y, z = shown // (grid[1] * grid[2]), shown // grid[2] % grid[1], shown % grid[2]
        self._places = (samples.flatten(), x.flatten(), y.flatten(), z.flatten())
        self._halo_rows: dict[int, Tensor] = {}

    def mask(self) -> Tensor:
        """(B, x, y, z), true where a patch is visible."""
        mask = torch.zeros(len(self.shown), *self.grid, dtype=torch.bool, device=self.shown.device)
        mask[self._places] = True
        return mask

    def cut(self, volumes: Tensor) -> Tensor:
        """(B, C, X, Y, Z) to the visible blocks, (N, C, b, b, b)."""
        side = volumes.shape[2] // self.grid[0]
        patches = rearrange(
            volumes, "b c (x i) (y j) (z k) -> b x y z i j k c", i=side, j=side, k=side
        )
        return patches[self._places].movedim(-1, 1)

    def paste(self, blocks: Tensor, fill: Tensor) -> Tensor:
        """Blocks back in their volumes, with the vector `fill`, (C,), at every hidden voxel."""
        blocks = blocks.movedim(1, -1)
        patches = fill.to(blocks.dtype).expand(len(self.shown), *self.grid, *blocks.shape[1:])
        patches = patches.index_put(self._places, blocks)
        return rearrange(patches, "b x y z i j k c -> b (x i) (y j) (z k) c").movedim(-1, 1)

    def with_halo(self, blocks: Tensor) -> Tensor:
        """Each block with a one-voxel margin: its visible neighbours' values, and 0 elsewhere."""
        count, channels, side = blocks.shape[:3]
        rows = F.pad(rearrange(blocks, "n c i j k -> (n i j k) c"), (0, 0, 0, 1))
        if side not in self._halo_rows:
            self._halo_rows[side] = self._number_halos(count, side)
        padded = rows.index_select(0, self._halo_rows[side])
        return padded.view(count, side + 2, side + 2, side + 2, channels).movedim(-1, 1)

    def _number_halos(self, count: int, side: int) -> Tensor:
        """For each voxel of each padded block, the row that holds it; the last row is zeros."""
        zero_row = count * side**3
        numbers = torch.arange(zero_row + 1, device=self.shown.device)
        volumes = self.paste(numbers[:-1].view(count, 1, side, side, side), fill=numbers[-1:])
        windows = F.pad(volumes[:, 0], (1,) * 6, value=zero_row)
        for axis in (1, 2, 3):
            windows = windows.unfold(axis, side + 2, side)
        return windows[self._places].flatten()


def to_voxels(mask: Tensor, side: int) -> Tensor:
    """A value a patch, (B, x, y, z), as a value a voxel, (B, 1, X, Y, Z)."""
    return repeat(mask, "b x y z -> b 1 (x i) (y j) (z k)", i=side, j=side, k=side)
