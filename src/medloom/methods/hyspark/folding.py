"""Up-sampling and the convolution after it, as one operation.

Nothing nonlinear lies between the two, so together they are one transposed convolution with
kernel 4 and stride 2. That takes 8 taps an output voxel instead of 29, and the up-sampled
tensor, the largest of a step, never exists.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.networks.convolutions import channels_last


def upsample_and_convolve(x: Tensor, up: nn.ConvTranspose3d, conv: nn.Conv3d) -> Tensor:
    """`conv(up(x))` for an `up` with kernel and stride 2 and a padded `conv` with kernel 3."""
    # For each pair of channels, building the kernel costs 216 products a channel of `up`, and
    # saves 160 an input voxel: wide layers on small grids are left as they are.
    if 216 * up.out_channels > 160 * x[:, 0].numel():
        return conv(up(x))
    assert up.bias is not None and conv.bias is not None
    with torch.autocast(x.device.type, enabled=False):
        # `up`'s kernel, as a tiny volume of its output channels, fully convolved by `conv`.
        kernel = F.conv_transpose3d(up.weight, conv.weight.flip(2, 3, 4).transpose(0, 1))
        bias = _convolved_constant(up.bias, conv.weight, [2 * side for side in x.shape[2:]])
    return F.conv_transpose3d(channels_last(x), kernel, conv.bias, stride=2, padding=1).add_(bias)


def _convolved_constant(vector: Tensor, weight: Tensor, shape: list[int]) -> Tensor:
    """A zero-padded convolution of a volume filled with `vector`: (C, X, Y, Z).

    It differs on faces, edges and corners, where some taps fall outside.
    """
    inside = [F.pad(vector.new_ones(side), (1, 1)).unfold(0, 3, 1) for side in shape]  # (side, 3)
    taps = torch.einsum("omijk,m->ijko", weight, vector)
    taps = torch.einsum("zk,ijko->ijzo", inside[2], taps)
    taps = torch.einsum("yj,ijzo->iyzo", inside[1], taps)
    return torch.einsum("xi,iyzo->xyzo", inside[0], taps).movedim(-1, 0)
