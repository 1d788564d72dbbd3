"""Normalisation layers for volumes, (B, C, X, Y, Z)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.core import ranks


def at_least_float32(values: Tensor) -> Tensor:
    """Sums over a volume overflow in half precision; float64 stays as it is."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


class BatchNorm(nn.BatchNorm3d):
    """Batch norm whose statistics span all processes. Unlike `nn.SyncBatchNorm`, also on CPUs."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or ranks.world_size() == 1:
            return super().forward(x)
        wide = at_least_float32(x)
        variance, mean = (
            part.double() for part in torch.var_mean(wide, (0, 2, 3, 4), correction=0)
        )
        # Sums and counts, so that processes may hold unequal shares of the batch.
        moments = torch.stack([torch.ones_like(mean), mean, variance + mean**2])
        count, total, squares = ranks.sum_over_ranks(moments * x[:, 0].numel())
        mean = total / count
        variance = squares / count - mean**2
        self._track(mean, variance * count / (count - 1))
        scale = self.weight * (variance + self.eps).rsqrt()
        shift = self.bias - mean * scale
        scale, shift = (part.to(wide.dtype).view(-1, 1, 1, 1) for part in (scale, shift))
        return torch.addcmul(shift, wide, scale).to(x.dtype)

    @torch.no_grad()
    def _track(self, mean: Tensor, variance: Tensor) -> None:
        assert self.momentum is not None and self.num_batches_tracked is not None
        for running, value in ((self.running_mean, mean), (self.running_var, variance)):
            assert running is not None
            running.lerp_(value.to(running.dtype), self.momentum)
        self.num_batches_tracked += 1


class InstanceNorm(nn.InstanceNorm3d):
    """Instance norm that keeps channels last on a CPU, where PyTorch's copies to channels first."""

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return super().forward(x)
        # Batch norm of a single sample is its instance norm.
        return torch.cat(
            [
                F.batch_norm(
                    sample, None, None, self.weight, self.bias, training=True, eps=self.eps
                )
                for sample in x.split(1)
            ]
        )
