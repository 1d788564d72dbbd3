"""Sums the gradients over all ranks, on a GPU while the backward pass is still running.

This is the scheme of PyTorch's DistributedDataParallel (Li et al., 2020, arXiv:2006.15704), whose
class needs every step to pass through one module's `forward`. Here a method calls the parts of
its network itself, and a step may have several updates that train different parts.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from medloom.core import ranks
from medloom.core.tensors import sum_over_ranks

BUCKET_BYTES = 25 * 2**20


class GradientExchange:
    """The all-reduce of one kind of update, whose gradients are always ready in the same order.

    Without `overlaps` there is one all-reduce in a fixed order, so a run resumes bit for bit.
    """

    def __init__(self, network: nn.Module, overlaps: bool) -> None:
        self.weights = [weight for weight in network.parameters() if weight.requires_grad]
        self.overlaps = overlaps and ranks.world_size() > 1
        self._buckets: list[list[int]] = []
        self._bucketed_for: list[int] = []
        """The weights that had a gradient when the buckets were made."""
        self._ready: dict[int, None] = {}
        self._sent: list[tuple[Sequence[int], Tensor, Any]] = []

    @contextmanager
    def last_pass(self) -> Iterator[None]:
        """Encloses the update's last backward pass, which sends each bucket once it is ready."""
        self._ready, self._sent = {}, []
        with ExitStack() as hooks:
            for index, weight in enumerate(self.weights if self.overlaps else ()):
                hook = weight.register_post_accumulate_grad_hook(lambda _, n=index: self._mark(n))
                hooks.callback(hook.remove)
            yield

    def _mark(self, index: int) -> None:
        assert index not in self._ready, "reentrant checkpointing added to a finished gradient"
        self._ready[index] = None
        # Every rank must send the same buckets in the same order.
        for bucket in self._buckets[len(self._sent) :]:
            if not all(member in self._ready for member in reversed(bucket)):
                break
            self._send(bucket)

    def finish(self) -> None:
        """A gradient that is None on every rank stays None, or weight decay would be applied."""
        if ranks.world_size() == 1:
            return
        has_gradient = torch.tensor([int(weight.grad is not None) for weight in self.weights])
        for bucket in self._buckets[len(self._sent) :]:
            self._send(bucket)
        present = sum_over_ranks(has_gradient).nonzero()[:, 0].tolist()
        if rest := sorted({*present}.difference(*self._buckets)):
            self._send(rest)
        for members, summed, request in self._sent:
            with ranks.detecting_lost_processes():
                request.wait()
            gradients = self._gradients(members)
            torch.split_with_sizes_copy(summed, [*map(len, gradients)], out=gradients)
        for index in {*range(len(self.weights))}.difference(present):
            self.weights[index].grad = None
        self._sent = []
        if self.overlaps and present != self._bucketed_for:
            self._buckets = self._split(ranks.gather([*self._ready])[0])
            self._bucketed_for = present

    def _send(self, bucket: Sequence[int]) -> None:
        values = torch.cat(self._gradients(bucket))
        with ranks.detecting_lost_processes():
            self._sent.append((bucket, values, dist.all_reduce(values, async_op=True)))

    def _gradients(self, bucket: Sequence[int]) -> list[Tensor]:
        """Returns flat views in memory order, which is that of the weight on every rank."""
        views = []
        for weight in map(self.weights.__getitem__, bucket):
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            views.append(weight.grad.as_strided((weight.numel(),), (1,)))
        return views

    def _split(self, order: Sequence[int]) -> list[list[int]]:
        buckets: list[list[int]] = []
        size = BUCKET_BYTES
        for index in order:
            if size >= BUCKET_BYTES:
                buckets.append([])
                size = 0
            buckets[-1].append(index)
            size += self.weights[index].nbytes
        return buckets
