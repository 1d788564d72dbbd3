"""Runs calls on a simulated CUDA device, whose tensors say `cuda` but are computed on the CPU.

The simulator patches PyTorch for good, so it gets processes of its own. It depends on private
parts of PyTorch, and is not part of the project.
"""

import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch

from medloom.core import ranks

TOOLS = Path(__file__).parents[3] / "shared" / "tools"
aten = torch.ops.aten


@contextmanager
def simulated_gpu(memory_gb=24, tools=TOOLS, **options):
    with patch.object(sys, "path", [*sys.path, str(tools)]):
        import simcuda

    simcuda.KERNELS |= SYNC_BATCH_NORM_KERNELS
    card = SimpleNamespace(total_memory=memory_gb * 1e9)
    with (
        patch.object(torch.cuda, "get_device_properties", lambda _: card),
        simcuda.simulated_cuda(gpus=ranks.world_size(), **options) as gpu,
    ):
        yield gpu


def simulated(call, **options):
    with simulated_gpu(**options):
        return call()


def _float(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _per_channel(values, like):
    return values.view(-1, *[1] * (like.ndim - 2))


def _other_axes(x):
    return [0, *range(2, x.ndim)]


def _stats(_, x, eps):
    variance, mean = torch.var_mean(_float(x), _other_axes(x), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(_, x, means, inverse_stds, running_mean, running_var, momentum, eps, counts):
    total, counts = counts.sum(), counts[:, None]
    mean = (counts * means).sum(0) / total
    variance = (counts * (inverse_stds**-2 - eps + (means - mean) ** 2)).sum(0) / total
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def _normalise(_, x, weight, bias, mean, inverse_std, eps):
    scale = inverse_std if weight is None else inverse_std * weight
    y = (x - _per_channel(mean, x)) * _per_channel(scale, x)
    return (y if bias is None else y + _per_channel(bias, x)).to(x.dtype)


def _backward_reduce(_, grad_y, x, mean, inverse_std, weight, *needed):
    total = _float(grad_y).sum(_other_axes(x))
    moment = (grad_y * (x - _per_channel(mean, x))).sum(_other_axes(x))
    return total, moment, moment * inverse_std, total.clone()


def _backward_elements(_, grad_y, x, mean, inverse_std, weight, total, moment, counts):
    scale = inverse_std if weight is None else inverse_std * weight
    slope = _per_channel(moment * inverse_std**2, x)
    shift = (_per_channel(total, x) + (x - _per_channel(mean, x)) * slope) / counts.sum()
    return ((grad_y - shift) * _per_channel(scale, x)).to(x.dtype)


SYNC_BATCH_NORM_KERNELS = {
    aten.batch_norm_stats: _stats,
    aten.batch_norm_gather_stats_with_counts: _gather_stats,
    aten.batch_norm_elemt: _normalise,
    aten.batch_norm_backward_reduce: _backward_reduce,
    aten.batch_norm_backward_elemt: _backward_elements,
}
"""PyTorch has these only for CUDA."""
