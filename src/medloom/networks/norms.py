"""Normalisation layers for volumes, (B, C, X, Y, Z).

PyTorch's own do not serve on a CPU: `nn.SyncBatchNorm` refuses one, and with channels last its
batch norm adds up a whole volume in one float32 sum, which is 3e-4 off at 96³.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.core import ranks
from medloom.networks.convolutions import channels_last
from medloom.networks.recomputing import is_second_pass


def at_least_float32(values: Tensor) -> Tensor:
    """Sums over a volume overflow in half precision; float64 stays as it is."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


class BatchNorm(nn.BatchNorm3d):
    """Batch norm whose statistics span all processes."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        assert self.momentum is not None and self.num_batches_tracked is not None
        momentum = 0.0 if is_second_pass() else self.momentum
        self.num_batches_tracked += not is_second_pass()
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
        if not x.is_cpu:
            return super().forward(x)
        ones = torch.ones(self.num_features)
        weight, bias = (self.weight, self.bias) if self.affine else (ones, 0 * ones)
        return _Normalise.apply(x, weight, bias, self.eps, False)[0]


class _Rows:
    """Volumes as (B, X·Y, Z·C). Rows this long are fast even where the channels are few."""

    def __init__(self, like: Tensor, over_batch: bool) -> None:
        self.like = like.new_empty(0)
        self.shape, self.over_batch = like.shape, over_batch

    def of(self, volumes: Tensor) -> Tensor:
        return channels_last(volumes).movedim(1, -1).flatten(3).flatten(1, 2)

    def new_volumes(self) -> Tensor:
        like, layout = self.like, torch.channels_last_3d
        return torch.empty(self.shape, dtype=like.dtype, device=like.device, memory_format=layout)

    def sums(self, rows: Tensor) -> Tensor:
        """Of each sample and channel: (B, C) in float64."""
        return rows.sum(1).double().unflatten(1, (self.shape[-1], -1)).sum(1)

    def means(self, *sums: Tensor) -> tuple[Tensor, ...]:
        """Sums as means, then the count. Processes may hold unequal shares of a batch."""
        totals = torch.stack([*sums, torch.full_like(sums[0], self.shape[2:].numel())])
        if self.over_batch:
            totals = ranks.sum_over_ranks(totals.sum(1, keepdim=True))
        return *(totals[:-1] / totals[-1]), totals[-1]

    def spread(self, values: Tensor) -> Tensor:
        """A value a channel, (B or 1, C), along a row."""
        dtype = at_least_float32(self.like).dtype
        return values.to(dtype).repeat(1, self.shape[-1])[:, None]


class _Normalise(torch.autograd.Function):
    """Gives the normalised volumes, the mean and the unbiased variance."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, over_batch: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows = ctx.rows = _Rows(x, over_batch)
        values = at_least_float32(rows.of(x))
        mean, count = rows.means(rows.sums(values))
        centred = values - rows.spread(mean)
        variance, _ = rows.means(rows.sums(centred * centred))
        inverse_std = (variance + eps).rsqrt()
        scale = weight * inverse_std
        y = rows.new_volumes()
        torch.addcmul(rows.spread(bias[None]), centred, rows.spread(scale), out=rows.of(y))
        ctx.save_for_backward(centred.to(x.dtype), inverse_std, scale)
        unbiased = variance * count / (count - 1)
        ctx.mark_non_differentiable(mean, unbiased)
        return y, mean, unbiased

    @staticmethod
    def backward(ctx: Any, for_y: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        rows, (centred, inverse_std, scale) = ctx.rows, ctx.saved_tensors
        gradient = at_least_float32(rows.of(for_y))
        for_bias, for_weight = rows.sums(gradient), rows.sums(gradient * centred) * inverse_std
        # What moves the mean or the variance is taken out of the input's gradient.
        shifting, stretching, _count = rows.means(for_bias, for_weight)
        for_x = torch.addcmul(rows.spread(-scale * shifting), gradient, rows.spread(scale))
        for_x.addcmul_(centred, rows.spread(-scale * stretching * inverse_std))
        for_x = for_x.view(len(for_y), *for_y.shape[2:], -1).movedim(-1, 1)
        return for_x, for_weight.sum(0), for_bias.sum(0), None, None
