"""Normalisation layers for volumes, and batch norm that is synchronised across ranks.

PyTorch's are unsuitable on a CPU: `nn.SyncBatchNorm` does not run there, and its channels-last
batch norm adds up a whole volume in one float32 sum, which has an error of 3e-4 at 96³.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.module_tracker import ModuleTracker

from medloom.core import ranks
from medloom.core.tensors import sum_over_ranks
from medloom.networks.ops.convolutions import channels_last, outermost_axis
from medloom.networks.ops.sync_batch_norm import SyncBatchNorm

MIN_VALUES_PER_KERNEL = 2**21
"""On a GPU, a kernel for each sample pays off only if it has this many values to work on."""


def at_least_float32(values: Tensor) -> Tensor:
    """Promotes half precision, in which sums over a volume overflow. Keeps float64 as it is."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def is_recomputation() -> bool:
    """Returns whether this forward pass is a repeat, which running statistics must not count."""
    return ModuleTracker().is_bw


class BatchNorm(nn.BatchNorm3d):
    """Batch norm whose statistics are synchronised across all ranks."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        assert self.momentum is not None and self.num_batches_tracked is not None
        self.num_batches_tracked += not is_recomputation()
        state = self.running_mean, self.running_var, self.weight, self.bias
        return _batch_norm(x, *state, True, self.momentum, self.eps)


def sync_batch_norms(network: nn.Module) -> None:
    """Synchronises a 2D network's batch norms across ranks, also under gradient checkpointing.

    timm has separate batch norm classes, fused with activations. All of them call `F.batch_norm`,
    so that call is intercepted and the layers keep their classes.
    """
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            norm.forward = partial(_intercepted_forward, norm)  # type: ignore[method-assign]


def _intercepted_forward(norm: nn.Module, x: Tensor) -> Tensor:
    with _InterceptBatchNorm():
        return type(norm).forward(norm, x)


class _InterceptBatchNorm(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return (_batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """Computes `F.batch_norm` over the batches of all ranks."""
    momentum, is_volume = 0.0 if is_recomputation() else momentum, x.ndim == 5
    if not training or (ranks.world_size() == 1 and not (is_volume and x.is_cpu)):
        return F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
    if x.is_cuda:
        return SyncBatchNorm.apply(x, weight, bias, running_mean, running_var, momentum, eps)
    if weight is None or bias is None:
        weight = torch.ones(x.shape[1], device=x.device)
        bias = 0 * weight
    volumes = x if is_volume else x.view(*x.shape[:2], *[1] * (5 - x.ndim), *x.shape[2:])
    y, *statistics = _Normalise.apply(volumes, weight, bias, eps, True)
    for running, statistic in zip((running_mean, running_var), statistics, strict=True):
        if running is not None:
            running.lerp_(statistic[0].to(running.dtype), momentum)
    return y if is_volume else y.view(x.shape)


class InstanceNorm(nn.InstanceNorm3d):
    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return super().forward(x)
        if not x.is_cpu:
            is_cheap = len(x) == 1 or x[0].numel() >= MIN_VALUES_PER_KERNEL
            return self._by_sample(x) if is_cheap else super().forward(x)
        ones = torch.ones(self.num_features)
        weight, bias = (self.weight, self.bias) if self.affine else (ones, 0 * ones)
        axis = 2 + outermost_axis(x)  # the order of the voxels is immaterial, so none is moved
        y = _Normalise.apply(x.movedim(axis, 2), weight, bias, self.eps, False)[0]
        return y.movedim(2, axis)

    def _by_sample(self, x: Tensor) -> Tensor:
        """Batch norm of one sample keeps channels last, which PyTorch's instance norm copies."""
        normalise = partial(F.batch_norm, weight=self.weight, bias=self.bias, eps=self.eps)
        if len(x) == 1:
            return normalise(x, None, None, training=True)
        return torch.cat([normalise(sample, None, None, training=True) for sample in x.split(1)])

    def over(self, x: Tensor, mask: Tensor) -> Tensor:
        """Normalises the voxels in a (B, 1, X, Y, Z) mask by their statistics. The rest are 0."""
        values, axes = at_least_float32(x), (2, 3, 4)
        count = mask.sum(axes, keepdim=True)
        centred = (values - (values * mask).sum(axes, keepdim=True) / count) * mask
        y = centred * (centred.square().sum(axes, keepdim=True) / count + self.eps).rsqrt()
        return (y * self.weight.view(-1, 1, 1, 1) + self.bias.view(-1, 1, 1, 1) * mask).to(x.dtype)


class _Rows:
    """Views volumes as (G, rows, Z·C), for G groups that are normalised separately.

    PyTorch's batch norm then treats each of the Z·C columns as a channel. That keeps its sums short
    and its SIMD vectors full, and it reads half precision without a copy.
    """

    def __init__(self, like: Tensor, over_batch: bool) -> None:
        self.like = like.new_empty(0)
        self.shape, self.over_batch = like.shape, over_batch
        self.dtype = at_least_float32(self.like).dtype
        self.groups = 1 if over_batch else len(like)
        self.length = like.shape[1] * like.shape[-1]

    def view_rows(self, volumes: Tensor) -> Tensor:
        return channels_last(volumes).movedim(1, -1).view(self.groups, -1, self.length)

    def by_channel(self, pairs: Iterable[Sequence[Tensor]]) -> Tensor:
        """Stacks two values for each group and column into a (2, G, Z, C) float64 tensor."""
        values = torch.stack([row for part in zip(*pairs, strict=True) for row in part])
        return values.double().view(2, self.groups, self.shape[-1], -1)

    def means(self, sums: Tensor) -> tuple[Tensor, Tensor | int]:
        """Returns the means of (2, G, C) sums, and the count. Ranks may differ in batch size."""
        count = self.shape.numel() // (self.groups * self.shape[1])
        if not self.over_batch or ranks.world_size() == 1:
            return sums / count, count
        totals = sum_over_ranks(torch.cat([sums, torch.full_like(sums[:1], count)]))
        return totals[:2] / totals[2], totals[2]

    def spread(self, *values: Tensor) -> Tensor:
        """Repeats each (G, C) tensor along a row, which gives (values, G, Z·C)."""
        return torch.stack(values).to(self.dtype).repeat(1, 1, self.shape[-1])

    def scaled(self, rows: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        """Returns `rows * scale + shift` as new volumes, computed in one pass and rounded once."""
        like, layout = self.like, torch.channels_last_3d
        y = torch.empty(self.shape, dtype=like.dtype, device=like.device, memory_format=layout)
        mean, variance = scale.new_zeros(self.length), scale.new_ones(self.length)
        for x, a, b, out in zip(rows, scale, shift, self.view_rows(y), strict=True):
            unused = scale.new_empty(0), scale.new_empty(0)
            torch.native_batch_norm(x, a, b, mean, variance, False, 0, 0, out=(out, *unused))
        return y


class _Normalise(torch.autograd.Function):
    """Returns the normalised volumes, the mean and the unbiased variance."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, over_batch: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows = ctx.rows = _Rows(x, over_batch)
        values = rows.view_rows(x)
        # These running statistics are unused, but their dtype sets the precision of the results.
        a, b = x.new_zeros(2, rows.length, dtype=rows.dtype)
        moments = rows.by_channel(torch.batch_norm_update_stats(group, a, b, 0) for group in values)
        moments[1] += moments[0].square()
        (mean, mean_square), count = rows.means(moments.sum(2) * values.shape[1])
        variance = (mean_square - mean.square()).clamp_(min=0)
        inverse_std = (variance + eps).rsqrt()
        scale = weight * inverse_std
        ctx.save_for_backward(values, mean, inverse_std, scale)
        unbiased = variance * count / (count - 1)
        ctx.mark_non_differentiable(mean, unbiased)
        return rows.scaled(values, *rows.spread(scale, bias - mean * scale)), mean, unbiased

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        rows, (values, mean, inverse_std, scale) = ctx.rows, ctx.saved_tensors
        gradient, output_mask = rows.view_rows(grad_y), [False, True, True]
        groups = zip(gradient, values, *rows.spread(scale, mean, inverse_std), strict=True)
        sums = rows.by_channel(
            torch.ops.aten.native_batch_norm_backward(
                grad_group, x, weight, None, None, *statistics, True, 0, output_mask
            )[1:]
            for grad_group, x, weight, *statistics in groups
        ).sum(2)
        # Subtract the components of the input's gradient that change the mean or the variance.
        (mean_grad_weight, mean_grad_bias), _count = rows.means(sums)
        scale = scale.to(gradient.dtype).double()  # rounded as in the final product
        slope = -scale * mean_grad_weight * inverse_std
        slope, shift, scale = rows.spread(slope, -scale * mean_grad_bias - slope * mean, scale)
        grad_x = rows.scaled(values, slope, shift)
        rows.view_rows(grad_x).addcmul_(gradient, scale.to(gradient.dtype)[:, None])
        return grad_x, *sums.sum(1), None, None
