"""Up-sampling and the convolution after it, as one operation.

Nothing nonlinear lies between the two, so together they are one transposed convolution with
kernel 4 and stride 2. That takes 8 taps an output voxel instead of 29, and the up-sampled
tensor, the largest of a step, never exists.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.networks.ops.convolutions import channels_last


def folding_pays(x: Tensor, up: nn.ConvTranspose3d) -> bool:
    """For each pair of channels, building the kernel costs 216 products a channel of `up`, and
    saves 160 an input voxel: wide layers on small grids are best left as they are.
    """
    return not torch.compiler.is_exporting() and 216 * up.out_channels <= 160 * x[:, 0].numel()


def upsample_and_convolve(x: Tensor, up: nn.ConvTranspose3d, weight: Tensor, bias: Any) -> Tensor:
    """An `up` with kernel and stride 2, then a padded convolution with kernel 3."""
    assert up.bias is not None
    with torch.autocast(x.device.type, enabled=False):
        # `up`'s kernel, as a tiny volume of its output channels, fully convolved by `weight`.
        kernel = F.conv_transpose3d(up.weight, weight.flip(2, 3, 4).transpose(0, 1))
    y = F.conv_transpose3d(channels_last(x), kernel, bias, stride=2, padding=1)
    with torch.autocast(x.device.type, enabled=False):
        return y.add_(_convolved_constant(up.bias, weight, like=y))


def _convolved_constant(vector: Tensor, weight: Tensor, like: Tensor) -> Tensor:
    """A zero-padded convolution of a volume filled with `vector`, shaped as `like`.

    It differs on faces, edges and corners, where some taps fall outside.
    """
    inside = [F.pad(vector.new_ones(side), (1, 1)).unfold(0, 3, 1) for side in like.shape[2:]]
    taps = torch.einsum("omijk,m->ijko", weight, vector)
    taps = torch.einsum("zk,ijko->ijzo", inside[2], taps)
    taps = torch.einsum("yj,ijzo->iyzo", inside[1], taps)
    constant = inside[0].to(like.dtype) @ taps.flatten(1).to(like.dtype)
    # Spread over the batch while channels are last, so that the gradient is summed as it lies.
    return constant.unflatten(1, taps.shape[1:]).expand(len(like), -1, -1, -1, -1).movedim(-1, 1)
