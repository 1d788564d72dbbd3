"""2D and 3D convolutions that match PyTorch's results but avoid its slow paths on a CPU."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial
from itertools import product
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.compiler import is_exporting
from torch.nn.grad import conv2d_weight

from medloom.core.autocast import full_precision

_MAX_IM2COL_PIXELS = 16
_MIN_IM2COL_CHANNELS = 64
_MKLDNN_THRESHOLD = 20480  # the bound in PyTorch's `use_mkldnn`
_MIN_AUTOCAST_ROWS = 64

Shape = tuple[int, ...]
Layer = TypeVar("Layer", bound=nn.Conv3d | nn.ConvTranspose3d | nn.Linear)


def initialised(layer: Layer, init: Callable[[Tensor], object]) -> Layer:
    """Initialises the layer's weight with `init`, and its bias with zeros."""
    assert layer.bias is not None
    init(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def channels_last(volumes: Tensor) -> Tensor:
    return volumes if is_exporting() else volumes.contiguous(memory_format=torch.channels_last_3d)


def _channels_first(tensor: Tensor) -> Tensor:
    # With one channel both layouts hold the same bytes, and only the strides tell them apart.
    return tensor.flatten().view(tensor.shape)


def needs_float32(x: Tensor, kernel: Sequence[int]) -> bool:
    """In bf16, oneDNN's weight gradient reads stray memory on inputs narrower than the kernel."""
    is_narrow = any(side < size for side, size in zip(x.shape[2:], kernel, strict=True))
    return is_narrow and x.is_cpu and torch.is_autocast_enabled("cpu")


def outermost_axis(volumes: Tensor) -> int:
    """Returns the spatial axis, from 0 to 2, whose planes lie one after another in memory."""
    return max(range(3), key=lambda n: volumes.stride(2 + n) * (volumes.shape[2 + n] > 1))


def _with_axis_first(
    axis: int,
    layer: nn.Conv3d | nn.ConvTranspose3d,
    x: Tensor,
    weight: Tensor,
    padding: Sequence[int],
) -> Tensor:
    """Convolves with `axis` outermost in memory, and in 2D if the kernel does not extend along it.

    oneDNN vectorises along the innermost axis, so a few thick slices there take three times as
    long. In bf16, its gradient of a 1 × 3 × 3 kernel also hangs or crashes.
    """
    order = [axis, *(other for other in range(3) if other != axis)]
    stride, padding = ([sides[n] for n in order] for sides in (layer.stride, padding))
    x, weight = channels_last(x.movedim(2 + axis, 2)), weight.movedim(2 + axis, 2)
    if weight.shape[2] == stride[0] == 1:
        convolve = F.conv_transpose2d if layer.transposed else F.conv2d
        slices = x.transpose(1, 2).flatten(0, 1)
        y = convolve(slices, weight[:, :, 0], layer.bias, stride[1:], padding[1:])
        y = y.unflatten(0, (len(x), -1)).transpose(1, 2)
    else:
        convolve = F.conv_transpose3d if layer.transposed else F.conv3d
        y = convolve(x, weight, layer.bias, stride, padding)
    return channels_last(y).movedim(2, 2 + axis)


def _slice_axis(layer: nn.Conv3d | nn.ConvTranspose3d, x: Tensor) -> int | None:
    """Returns the axis for `_with_axis_first`, or None where a CPU does better without it."""
    if not x.is_cpu or is_exporting() or layer.groups > 1 or needs_float32(x, layer.kernel_size):
        return None
    if flat := [axis for axis in range(3) if layer.kernel_size[axis] == layer.stride[axis] == 1]:
        return flat[-1]
    return outermost_axis(x) or None


def single_slice_axis(volumes: Tensor) -> int | None:
    return next((axis for axis in (2, 1, 0) if volumes.shape[2 + axis] == 1), None)


def _in_plane(layer: "Conv | ConvTranspose", x: Tensor, weight: Tensor, axis: int) -> Tensor:
    """Applies a layer to a single slice, with a 2D `weight`."""
    stride, padding = ((*s[:axis], *s[axis + 1 :]) for s in (layer.stride, layer.padding))
    convolve: Any = F.conv_transpose2d if layer.transposed else F.conv2d
    x = x.squeeze(2 + axis).contiguous(memory_format=torch.channels_last)
    is_narrow = needs_float32(x, weight.shape[2:])
    with torch.autocast("cpu", enabled=False) if is_narrow else nullcontext():
        y = convolve(x.float() if is_narrow else x, weight, layer.bias, stride, padding)
    return channels_last(y.unsqueeze(2 + axis))


def repeat_single_slices(network: nn.Module) -> None:
    """Lets a 3D network take a single slice, which it treats as a stack of copies of that slice.

    Each kernel is then summed across the slices, so that it costs as much as a 2D one.
    """
    for conv in network.modules():
        if isinstance(conv, Conv):
            conv.repeats_single_slices = True


class ConvTranspose(nn.ConvTranspose3d):
    """A transposed convolution that runs in float32 where bf16 would give a wrong gradient."""

    def forward(self, x: Tensor, output_size: list[int] | None = None) -> Tensor:
        if (axis := _slice_axis(self, x)) is not None and output_size is None:
            return _with_axis_first(axis, self, x, self.weight, cast(Shape, self.padding))
        if not needs_float32(x, self.kernel_size):
            return super().forward(x, output_size)
        with torch.autocast("cpu", enabled=False):
            return super().forward(x.float(), output_size)

    def onto(self, x: Tensor, like: Tensor) -> Tensor:
        """Upsamples to the grid of `like`. If that is one slice, the new slices are averaged."""
        if (axis := single_slice_axis(like)) is None or self.stride[axis] == 1:
            return self(x)
        return _in_plane(self, x, self.weight.mean(2 + axis), axis)


class Conv(nn.Conv3d):
    """A convolution with "same" padding, whose output is channels-last."""

    repeats_single_slices = False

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
        return self._convolve(x, self.weight, pad)

    def _convolve(self, x: Tensor, weight: Tensor, pad: bool) -> Tensor:
        if self.repeats_single_slices and (single := single_slice_axis(x)) is not None:
            return _in_plane(self, x, weight.sum(2 + single), single)
        padding = self.margin if pad else (0, 0, 0)
        is_2d = x.shape[-1] == self.kernel_size[-1] == 1
        if is_2d and self.groups == 1 and not needs_float32(x, self.kernel_size):
            # The 3D kernels vectorise along the last axis, and would idle.
            flat = F.conv2d(x[..., 0], weight[..., 0], self.bias, self.stride[:2], padding[:2])
            return channels_last(flat[..., None])
        if not x.is_cpu or is_exporting():
            return F.conv3d(x, weight, self.bias, self.stride, padding, groups=self.groups)
        if self.groups > 1:
            assert self.groups == self.in_channels == self.out_channels and max(self.stride) == 1
            return _Depthwise.apply(channels_last(x), weight, self.bias, padding)
        if weight.numel() > 8 * x.numel():
            return _as_matrix_product(x, weight, self.bias, self.stride, padding)
        if (axis := _slice_axis(self, x)) is not None:
            return _with_axis_first(axis, self, x, weight, padding)
        if needs_float32(x, self.kernel_size):
            with torch.autocast("cpu", enabled=False):
                return self._convolve(x.float(), weight, pad).to(torch.get_autocast_dtype("cpu"))
        # PyTorch uses a slow generic kernel for a small input at batch size 1, but never at 2.
        is_slow = len(x) == 1 and x[0, ..., 0].numel() <= _MKLDNN_THRESHOLD
        if pad and is_slow and x.shape[2] % (2 * self.stride[0]) == 0:
            return self._convolve_in_halves(x, weight)
        return self._convolve_in_fastest_layout(x, weight, padding)

    def _convolve_in_fastest_layout(
        self, x: Tensor, weight: Tensor, padding: tuple[int, int, int]
    ) -> Tensor:
        # Channels last is the faster layout, except on a scan's few channels (5 times slower).
        if self.in_channels < 4:
            x, weight = _channels_first(x), _channels_first(weight)
        else:
            x = channels_last(x)
        return channels_last(F.conv3d(x, weight, self.bias, self.stride, padding))

    def _convolve_in_halves(self, x: Tensor, weight: Tensor) -> Tensor:
        """Convolves one sample as a batch of its two halves, each with its margin."""
        half, margin = x.shape[2] // 2, self.margin[0]
        halves = F.pad(x, (0, 0, 0, 0, margin, margin))
        halves = torch.cat([halves[:, :, : half + 2 * margin], halves[:, :, half:]])
        both = self._convolve_in_fastest_layout(halves, weight, (0, *self.margin[1:]))
        return rearrange(both, "half c x y z -> 1 (half x) y z c").movedim(-1, 1)


class StandardisedConv(Conv):
    """A convolution with scaled weight standardisation (Brock et al., 2021, arXiv:2101.08692).

    Each filter has a mean of 0 and the length `gain`. That keeps training as stable as a norm layer
    does, while a voxel's output depends on no statistic of its patch or its batch.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: tuple[int, int, int],
        stride: tuple[int, int, int],
        gain: float,
    ) -> None:
        super().__init__(inputs, outputs, kernel, stride)
        nn.init.zeros_(self.get_parameter("bias"))
        self.gain = nn.Parameter(torch.full((outputs,), gain))

    def forward(self, x: Tensor, pad: bool = True) -> Tensor:
        filters = self.weight.movedim(1, -1)  # which is their order in memory
        with full_precision(x.device):
            standardised = F.layer_norm(filters, filters.shape[1:], eps=1e-10)
        scale = self.gain.view(-1, 1, 1, 1, 1) / filters[0].numel() ** 0.5
        return self._convolve(x, (standardised * scale).movedim(-1, 1), pad)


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
    has_few_rows = taps[..., 0].numel() < _MIN_AUTOCAST_ROWS
    with torch.autocast("cpu", enabled=False) if has_few_rows else nullcontext():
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
        axis = 2 + outermost_axis(x) if x.ndim == 5 and x.is_cpu and not is_exporting() else 2
        return super().forward(x.movedim(axis, 2).movedim(1, -1)).movedim(-1, 1).movedim(2, axis)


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
        x = x.to(gradient.dtype)
        if slice_padding:
            x = F.pad(x, (0, 0, 0, 0, slice_padding, slice_padding))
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


def fusing_is_faster(x: Tensor, up: nn.ConvTranspose3d) -> bool:
    """Returns whether fusing is faster, which it is not for wide layers on small grids.

    For each pair of channels, building the kernel costs 216 multiplications per channel of `up`,
    and saves 160 per input voxel.
    """
    return not is_exporting() and 216 * up.out_channels <= 160 * x[:, 0].numel()


def upsample_and_convolve(x: Tensor, up: nn.ConvTranspose3d, weight: Tensor, bias: Any) -> Tensor:
    """Applies `up`, with kernel and stride 2, and then a padded convolution with kernel 3.

    There is no nonlinearity between the two, so they fuse into one transposed convolution with
    kernel 4 and stride 2. That takes 8 taps per output voxel instead of 29, and the upsampled
    tensor, the largest of a step, is never materialised.
    """
    assert up.bias is not None
    with full_precision(x.device):
        # Treat the kernel of `up` as a tiny volume, and take its full convolution with `weight`.
        kernel = F.conv_transpose3d(up.weight, weight.flip(2, 3, 4).transpose(0, 1))
    y = F.conv_transpose3d(channels_last(x), kernel, bias, stride=2, padding=1)
    with full_precision(x.device):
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


def use_matrix_products(network: nn.Module) -> None:
    """Makes a 2D network's convolutions one matrix product (im2col) where that is faster.

    On a small feature map with many channels, oneDNN spends more time reordering the weights than
    multiplying. The layers keep their class, weights and, up to rounding, results.
    """
    for conv in network.modules():
        if type(conv) is nn.Conv2d and _is_plain(conv):
            conv.forward = partial(_conv2d_forward, conv)  # type: ignore[method-assign]


def _is_plain(conv: nn.Conv2d) -> bool:
    is_unsupported = conv.dilation != (1, 1) or isinstance(conv.padding, str)
    return conv.groups == 1 and conv.padding_mode == "zeros" and not is_unsupported


def _conv2d_forward(conv: nn.Conv2d, x: Tensor) -> Tensor:
    stride_h, stride_w = conv.stride
    small = x.shape[2:].numel() <= _MAX_IM2COL_PIXELS * stride_h * stride_w
    pointwise = conv.kernel_size == (1, 1) and conv.padding == (0, 0)
    # With channels last, oneDNN's strided 1 × 1 gradient overruns its memory for a few channels.
    if x.is_cpu and pointwise and (small or stride_h * stride_w > 1):
        pixels = x.movedim(1, -1)[:, ::stride_h, ::stride_w]
        return F.linear(pixels, conv.weight.flatten(1), conv.bias).movedim(-1, 1)
    if needs_float32(x, conv.kernel_size):
        with torch.autocast("cpu", enabled=False):
            return _conv2d_forward(conv, x.float()).to(torch.get_autocast_dtype("cpu"))
    is_faster = x.is_cpu and small and conv.in_channels >= _MIN_IM2COL_CHANNELS
    if not is_faster or torch.is_autocast_enabled("cpu"):
        return nn.Conv2d.forward(conv, x)
    y = _MatrixConv2d.apply(x.movedim(1, -1), conv.weight.movedim(1, -1), conv.stride, conv.padding)
    return (y if conv.bias is None else y + conv.bias).movedim(-1, 1)


class _MatrixConv2d(torch.autograd.Function):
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
