"""Batch norm over all ranks, with the CUDA kernels of PyTorch's SyncBatchNorm.

PyTorch's own function waits for the device in every layer, to leave out ranks without samples.
Here every rank has some.
"""

from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from medloom.core import ranks


class SyncBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        momentum: float,
        eps: float,
    ) -> Tensor:
        x, channels = _dense(x), x.shape[1]
        mean, inverse_std = torch.batch_norm_stats(x, eps)
        local = torch.cat(
            [mean, inverse_std, _constant(x.numel() // channels, mean.dtype, x.device)]
        )
        gathered = local.new_empty(ranks.world_size(), len(local))
        dist.all_gather([*gathered], local)
        means, inverse_stds, counts = gathered.split([channels, channels, 1], dim=1)
        if running_mean is None:  # the kernel would read the counts in the dtype of `x`
            running_mean, running_var = mean.new_zeros(2, channels)
        mean, inverse_std = torch.batch_norm_gather_stats_with_counts(
            x, means, inverse_stds, running_mean, running_var, momentum, eps, counts[:, 0]
        )
        ctx.save_for_backward(x, mean, inverse_std, weight, counts[:, 0])
        return torch.batch_norm_elemt(x, weight, bias, mean, inverse_std, eps)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, inverse_std, weight, counts = ctx.saved_tensors
        state, needed = (_dense(grad_y), x, mean, inverse_std, weight), ctx.needs_input_grad[:3]
        *sums, grad_weight, grad_bias = torch.batch_norm_backward_reduce(*state, *needed)
        grad_x = None
        if needed[0]:
            dist.all_reduce(totals := torch.stack(sums))
            grad_x = torch.batch_norm_backward_elemt(*state, totals[0], totals[1], counts.int())
        gradients = grad_x, grad_weight, grad_bias
        kept = (value if flag else None for value, flag in zip(gradients, needed, strict=True))
        return *kept, None, None, None, None


def _dense(x: Tensor) -> Tensor:
    return x if x.movedim(1, -1).is_contiguous() else x.contiguous()


@lru_cache(maxsize=256)
def _constant(value: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((1,), value, dtype=dtype, device=device)
