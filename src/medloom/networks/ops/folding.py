"""Fuses upsampling and the convolution after it into one operation.

There is no nonlinearity between the two, so together they are one transposed convolution with
kernel 4 and stride 2. That takes 8 taps per output voxel instead of 29, and the upsampled tensor,
the largest of a step, is never materialised.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.networks.ops.convolutions import channels_last


def fusing_is_faster(x: Tensor, up: nn.ConvTranspose3d) -> bool:
    """Returns whether fusing is faster, which it is not for wide layers on small grids.

    For each pair of channels, building the kernel costs 216 multiplications per channel of `up`,
    and saves 160 per input voxel.
    """
    return not torch.compiler.is_exporting() and 216 * up.out_channels <= 160 * x[:, 0].numel()


def upsample_and_convolve(x: Tensor, up: nn.ConvTranspose3d, weight: Tensor, bias: Any) -> Tensor:
    """Applies `up`, with kernel and stride 2, and then a padded convolution with kernel 3."""
    assert up.bias is not None
    with torch.autocast(x.device.type, enabled=False):
        # Treat the kernel of `up` as a tiny volume, and take its full convolution with `weight`.
        kernel = F.conv_transpose3d(up.weight, weight.flip(2, 3, 4).transpose(0, 1))
    y = F.conv_transpose3d(channels_last(x), kernel, bias, stride=2, padding=1)
    with torch.autocast(x.device.type, enabled=False):
        return y.add_(_convolved_constant(up.bias, weight, like=y))


def _convolved_constant(vector: Tensor, weight: Tensor, like: Tensor) -> Tensor:
    """Returns the zero-padded convolution of a volume filled with `vector`, shaped as `like`.

    The result differs on faces, edges and corners, where some taps fall outside the volume.
    """
    inside = [F.pad(vector.new_ones(side), (1, 1)).unfold(0, 3, 1) for side in like.shape[2:]]
    taps = torch.einsum("omijk,m->ijko", weight, vector)
    taps = torch.einsum("zk,ijko->ijzo", inside[2], taps)
    taps = torch.einsum("yj,ijzo->iyzo", inside[1], taps)
    constant = inside[0].to(like.dtype) @ taps.flatten(1).to(like.dtype)
    # Expand over the batch while channels are last, so the gradient is summed in memory order.
    return constant.unflatten(1, taps.shape[1:]).expand(len(like), -1, -1, -1, -1).movedim(-1, 1)
