"""3D convolutions that match PyTorch's results but avoid its slow paths on a CPU."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.compiler import is_exporting
from torch.nn.grad import conv2d_weight

_MKLDNN_THRESHOLD = 20480  # the bound in PyTorch's `use_mkldnn`
_MIN_AUTOCAST_ROWS = 64

Shape = tuple[int, ...]


def channels_last(volumes: Tensor) -> Tensor:
    return volumes if is_exporting() else volumes.contiguous(memory_format=torch.channels_last_3d)


def _channels_first(tensor: Tensor) -> Tensor:
    # With one channel both layouts hold the same bytes, and only the strides tell them apart.
    return tensor.flatten().view(tensor.shape)


def needs_float32(x: Tensor, kernel: Sequence[int]) -> bool:
    """In bf16, oneDNN's weight gradient reads stray memory on inputs narrower than the kernel."""
    is_narrow = any(side < size for side, size in zip(x.shape[2:], kernel, strict=True))
    return is_narrow and x.is_cpu and torch.is_autocast_enabled("cpu")


class Conv(nn.Conv3d):
    """A convolution with "same" padding, whose output is channels-last."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: tuple[int, int, int] = (3, 3, 3),
        stride: tuple[int, int, int] = (1, 1, 1),
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        self.margin = (kernel[0] // 2, kernel[1] // 2, kernel[2] // 2)
        super().__init__(inputs, outputs, kernel, stride, self.margin, groups=groups, bias=bias)

    def forward(self, x: Tensor, pad: bool = True) -> Tensor:
        """Without `pad`, the input must include the margin, and the output is that much smaller."""
        padding = self.margin if pad else (0, 0, 0)
        if (
            x.shape[-1] == self.kernel_size[-1] == 1
            and self.groups == 1
            and not needs_float32(x, self.kernel_size)
        ):
            # This is a 2D image. The 3D kernels vectorise along the last axis, and would idle.
            flat = F.conv2d(x[..., 0], self.weight[..., 0], self.bias, self.stride[:2], padding[:2])
            return channels_last(flat[..., None])
        if not x.is_cpu or is_exporting():
            return F.conv3d(x, self.weight, self.bias, self.stride, padding, groups=self.groups)
        if self.groups > 1:
            assert self.groups == self.in_channels == self.out_channels and max(self.stride) == 1
            return _Depthwise.apply(channels_last(x), self.weight, self.bias, padding)
        if self.weight.numel() > 8 * x.numel():
            return _as_matrix_product(x, self.weight, self.bias, self.stride, padding)
        if needs_float32(x, self.kernel_size):
            with torch.autocast("cpu", enabled=False):
                return self.forward(x.float(), pad).to(torch.get_autocast_dtype("cpu"))
        # PyTorch uses a slow generic kernel for a small input at batch size 1, but never at 2.
        if (
            pad
            and len(x) == 1
            and x[0, ..., 0].numel() <= _MKLDNN_THRESHOLD
            and x.shape[2] % (2 * self.stride[0]) == 0
        ):
            return self._convolve_in_halves(x)
        return self._convolve_in_fastest_layout(x, padding)

    def _convolve_in_fastest_layout(self, x: Tensor, padding: tuple[int, int, int]) -> Tensor:
        # Channels last is the faster layout, except on a scan's few channels (5 times slower).
        if self.in_channels < 4:
            x, weight = _channels_first(x), _channels_first(self.weight)
        else:
            x, weight = channels_last(x), self.weight
        return channels_last(F.conv3d(x, weight, self.bias, self.stride, padding))

    def _convolve_in_halves(self, x: Tensor) -> Tensor:
        """Convolves one sample as a batch of its two halves, each with its margin."""
        half, margin = x.shape[2] // 2, self.margin[0]
        halves = F.pad(x, (0, 0, 0, 0, margin, margin))
        halves = torch.cat([halves[:, :, : half + 2 * margin], halves[:, :, half:]])
        both = self._convolve_in_fastest_layout(halves, (0, *self.margin[1:]))
        return rearrange(both, "half c x y z -> 1 (half x) y z c").movedim(-1, 1)


def _as_matrix_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]
) -> Tensor:
    """Convolves by im2col, because oneDNN is slow to reorder weights that outnumber activations.

    Channels-last weights already are the matrix that the product needs.
    """
    taps = _tap_indices((len(x), *x.shape[2:]), weight.shape[2:], (*stride,), (*padding,))
    rows = F.pad(x.movedim(1, -1).flatten(0, 3).to(weight.dtype), (0, 0, 0, 1))
    patches = rows.index_select(0, taps.flatten()).view(*taps.shape[:4], -1)
    # Casting the weights to half precision takes longer than multiplying them with a few rows.
    with (
        torch.autocast("cpu", enabled=False)
        if taps[..., 0].numel() < _MIN_AUTOCAST_ROWS
        else nullcontext()
    ):
        y = F.linear(patches, weight.movedim(1, -1).flatten(1), bias)
    is_half = torch.is_autocast_enabled("cpu")
    return (y.to(torch.get_autocast_dtype("cpu")) if is_half else y).movedim(-1, 1)


@lru_cache(maxsize=64)
@torch.inference_mode(False)  # otherwise a later backward pass could not use the cached tensor
def _tap_indices(shape: Shape, kernel: Shape, stride: Shape, padding: Shape) -> Tensor:
    """Returns the flat voxel index of each tap, (B, X, Y, Z, taps). Padding is one past the end."""
    count = math.prod(shape)
    margins = [width for width in padding[::-1] for _ in range(2)]
    indices = F.pad(torch.arange(count).view(shape), margins, value=count)
    for axis, (size, step) in enumerate(zip(kernel, stride, strict=True), start=1):
        indices = indices.unfold(axis, size, step)
    return indices.flatten(4).contiguous()


class Pointwise(nn.Linear):
    """A 1 × 1 × 1 convolution, computed as one matrix product on channels-last volumes."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class _Depthwise(torch.autograd.Function):
    """A depthwise 3D convolution. PyTorch's backward pass takes about ten times its forward."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")  # type: ignore[untyped-decorator]
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, padding: tuple[int, int, int]
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.padding = padding
        return F.conv3d(x, weight, bias, padding=padding, groups=len(weight))

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")  # type: ignore[untyped-decorator]
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        gradient = channels_last(gradient)
        channels, _, *kernel = weight.shape
        full = [side - 1 - pad for side, pad in zip(kernel, ctx.padding, strict=True)]
        grad_x = F.conv3d(gradient, weight.flip(2, 3, 4), padding=full, groups=channels)

        # Each plane of the kernel is a 2D depthwise kernel on the volume's slices.
        def slices(volumes: Tensor) -> Tensor:
            return rearrange(volumes, "b c x y z -> (b x) y z c").movedim(-1, 1)

        slice_padding, *plane_padding = ctx.padding
        x = (
            F.pad(x.to(gradient.dtype), (0, 0, 0, 0, slice_padding, slice_padding))
            if slice_padding
            else x.to(gradient.dtype)
        )
        planes = [
            conv2d_weight(
                slices(x.narrow(2, plane, gradient.shape[2])),
                (channels, 1, *kernel[1:]),
                slices(gradient),
                padding=plane_padding,
                groups=channels,
            )
            for plane in range(kernel[0])
        ]
        return grad_x, torch.stack(planes, dim=2), gradient.sum((0, 2, 3, 4)), None
