"""2D convolutions as one matrix product (im2col), for shapes where PyTorch is slow on a CPU.

On a small feature map with many channels, oneDNN spends more time reordering the weights than
multiplying. Channels-last weights already are the matrix that the product needs.
"""

from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.networks.ops.convolutions import needs_float32

MAX_OUTPUT_PIXELS = 16
MIN_CHANNELS = 64


def use_matrix_products(network: nn.Module) -> None:
    """Patches the convolutions, which keep their class, weights and, up to rounding, results."""
    for conv in network.modules():
        if type(conv) is nn.Conv2d and _is_plain(conv):
            conv.forward = partial(_forward, conv)  # type: ignore[method-assign]


def _is_plain(conv: nn.Conv2d) -> bool:
    is_unsupported = conv.dilation != (1, 1) or isinstance(conv.padding, str)
    return conv.groups == 1 and conv.padding_mode == "zeros" and not is_unsupported


def _forward(conv: nn.Conv2d, x: Tensor) -> Tensor:
    stride_h, stride_w = conv.stride
    small = x.shape[2:].numel() <= MAX_OUTPUT_PIXELS * stride_h * stride_w
    pointwise = conv.kernel_size == (1, 1) and conv.padding == (0, 0)
    # With channels last, oneDNN's strided 1 × 1 gradient overruns its memory for a few channels.
    if x.is_cpu and pointwise and (small or stride_h * stride_w > 1):
        pixels = x.movedim(1, -1)[:, ::stride_h, ::stride_w]
        return F.linear(pixels, conv.weight.flatten(1), conv.bias).movedim(-1, 1)
    if needs_float32(x, conv.kernel_size):
        with torch.autocast("cpu", enabled=False):
            return _forward(conv, x.float()).to(torch.get_autocast_dtype("cpu"))
    is_faster = x.is_cpu and small and conv.in_channels >= MIN_CHANNELS
    if not is_faster or torch.is_autocast_enabled("cpu"):
        return nn.Conv2d.forward(conv, x)
    y = _Convolve.apply(x.movedim(1, -1), conv.weight.movedim(1, -1), conv.stride, conv.padding)
    return (y if conv.bias is None else y + conv.bias).movedim(-1, 1)


class _Convolve(torch.autograd.Function):
    """Convolves (B, H, W, C) feature maps with (O, KH, KW, C) weights."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: Any, padding: Any) -> Tensor:
        padded = F.pad(x, (0, 0, padding[1], padding[1], padding[0], padding[0]))
        ctx.save_for_backward(padded, weight)
        ctx.stride, ctx.padding = stride, padding
        patches = _patches(padded, weight, stride)
        y = x.new_empty(*patches.shape[:3], len(weight))
        torch.mm(patches.flatten(3).flatten(0, 2), weight.flatten(1).T, out=y.flatten(0, 2))
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        padded, weight = ctx.saved_tensors
        rows, patches = grad_y.flatten(0, 2), _patches(padded, weight, ctx.stride)
        grad_x = grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_weight = (rows.T @ patches.flatten(3).flatten(0, 2)).view(weight.shape)
        if ctx.needs_input_grad[0]:
            grad_patches = (rows @ weight.flatten(1)).view(patches.shape)
            grad_padded = padded.new_zeros(padded.shape)
            targets = _patches(grad_padded, weight, ctx.stride)
            # Add one tap at a time, because the patches overlap.
            for i, j in product(*map(range, weight.shape[1:3])):
                targets[:, :, :, i, j] += grad_patches[:, :, :, i, j]
            (top, left), (_, height, width, _) = ctx.padding, padded.shape
            grad_x = grad_padded[:, top : height - top, left : width - left].contiguous()
        return grad_x, grad_weight, None, None


def _patches(padded: Tensor, weight: Tensor, stride: tuple[int, int]) -> Tensor:
    """Returns the input patches as a (B, H', W', KH, KW, C) view."""
    rows = padded.unfold(1, weight.shape[1], stride[0])
    return rows.unfold(2, weight.shape[2], stride[1]).movedim(3, -1)
