"""Normalisation layers for volumes, (B, C, X, Y, Z).

PyTorch's own do not serve on a CPU: `nn.SyncBatchNorm` refuses one, and with channels last its
batch norm adds up a whole volume in one float32 sum, which is 3e-4 off at 96³.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.core import ranks
from medloom.core.tensors import sum_over_ranks
from medloom.networks.ops.checkpointing import is_recomputation
from medloom.networks.ops.convolutions import channels_last


def at_least_float32(values: Tensor) -> Tensor:
    """Sums over a volume overflow in half precision; float64 stays as it is."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


class BatchNorm(nn.BatchNorm3d):
    """Batch norm whose statistics span all processes."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        assert self.momentum is not None and self.num_batches_tracked is not None
        momentum = 0.0 if is_recomputation() else self.momentum
        self.num_batches_tracked += not is_recomputation()
        state = self.running_mean, self.running_var, self.weight, self.bias
        if ranks.world_size() == 1 and not x.is_cpu:
            return F.batch_norm(x, *state, True, momentum, self.eps)
        return shared_batch_norm(x, *state, momentum, self.eps)


def shared_batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """`F.batch_norm` in training, over the volumes of all processes."""
    if weight is None or bias is None:
        weight = torch.ones(x.shape[1], device=x.device)
        bias = 0 * weight
    y, *found = _Normalise.apply(x, weight, bias, eps, True)
    for running, own in zip((running_mean, running_var), found, strict=True):
        if running is not None:
            running.lerp_(own[0].to(running.dtype), momentum)
    return y


class InstanceNorm(nn.InstanceNorm3d):
    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or torch.compiler.is_exporting():
            return super().forward(x)
        ones = torch.ones(self.num_features)
        weight, bias = (self.weight, self.bias) if self.affine else (ones, 0 * ones)
        return _Normalise.apply(x, weight, bias, self.eps, False)[0]


class _Rows:
    """Volumes as (G, rows, Z·C), for G groups that are each normalised by themselves.

    PyTorch's batch norm then takes each of the Z·C columns for a channel. That keeps its sums short
    and its vectors full, and it reads half precision without a copy.
    """

    def __init__(self, like: Tensor, over_batch: bool) -> None:
        self.like = like.new_empty(0)
        self.shape, self.over_batch = like.shape, over_batch
        self.dtype = at_least_float32(self.like).dtype
        self.groups = 1 if over_batch else len(like)
        self.length = like.shape[1] * like.shape[-1]

    def of(self, volumes: Tensor) -> Tensor:
        return channels_last(volumes).movedim(1, -1).view(self.groups, -1, self.length)

    def by_channel(self, pairs: Iterable[Sequence[Tensor]]) -> Tensor:
        """Two values for each group and column, as (2, G, Z, C) in float64."""
        values = torch.stack([own for part in zip(*pairs, strict=True) for own in part])
        return values.double().view(2, self.groups, self.shape[-1], -1)

    def means(self, sums: Tensor) -> tuple[Tensor, Tensor | int]:
        """Of (2, G, C) sums, and the count. Processes may hold unequal shares of a batch."""
        count = self.shape.numel() // (self.groups * self.shape[1])
        if not self.over_batch or ranks.world_size() == 1:
            return sums / count, count
        totals = sum_over_ranks(torch.cat([sums, torch.full_like(sums[:1], count)]))
        return totals[:2] / totals[2], totals[2]

    def spread(self, *values: Tensor) -> Tensor:
        """Each (G, C), along a row: (values, G, Z·C)."""
        return torch.stack(values).to(self.dtype).repeat(1, 1, self.shape[-1])

    def scaled(self, rows: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        """New volumes, `rows * scale + shift`, in one pass and rounded once."""
        like, layout = self.like, torch.channels_last_3d
        y = torch.empty(self.shape, dtype=like.dtype, device=like.device, memory_format=layout)
        mean, variance = scale.new_zeros(self.length), scale.new_ones(self.length)
        for x, a, b, out in zip(rows, scale, shift, self.of(y), strict=True):
            unused = scale.new_empty(0), scale.new_empty(0)
            torch.native_batch_norm(x, a, b, mean, variance, False, 0, 0, out=(out, *unused))
        return y


class _Normalise(torch.autograd.Function):
    """Gives the normalised volumes, the mean and the unbiased variance."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, over_batch: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows = ctx.rows = _Rows(x, over_batch)
        values = rows.of(x)
        # Unused running statistics set the precision of the results.
        a, b = x.new_zeros(2, rows.length, dtype=rows.dtype)
        moments = rows.by_channel(torch.batch_norm_update_stats(own, a, b, 0) for own in values)
        moments[1] += moments[0].square()
        (mean, resize_image), count = rows.means(moments.sum(2) * values.shape[1])
        variance = (resize_image - mean.square()).clamp_(min=0)
        inverse_std = (variance + eps).rsqrt()
        scale = weight * inverse_std
        ctx.save_for_backward(values, mean, inverse_std, scale)
        unbiased = variance * count / (count - 1)
        ctx.mark_non_differentiable(mean, unbiased)
        return rows.scaled(values, *rows.spread(scale, bias - mean * scale)), mean, unbiased

    @staticmethod
    def backward(ctx: Any, for_y: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        rows, (values, mean, inverse_std, scale) = ctx.rows, ctx.saved_tensors
        gradient, wanted = rows.of(for_y), [False, True, True]
        groups = zip(gradient, values, *rows.spread(scale, mean, inverse_std), strict=True)
        sums = rows.by_channel(
            torch.ops.aten.native_batch_norm_backward(
                own, x, weight, None, None, *statistics, True, 0, wanted
            )[1:]
            for own, x, weight, *statistics in groups
        ).sum(2)
        # What moves the mean or the variance is taken out of the input's gradient.
        (stretching, shifting), _count = rows.means(sums)
        scale = scale.to(gradient.dtype).double()  # as it is in the last product
        slope = -scale * stretching * inverse_std
        slope, shift, scale = rows.spread(slope, -scale * shifting - slope * mean, scale)
        for_x = rows.scaled(values, slope, shift)
        rows.of(for_x).addcmul_(gradient, scale.to(gradient.dtype)[:, None])
        return for_x, *sums.sum(1), None, None
