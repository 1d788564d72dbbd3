"""Muon (Jordan et al., 2024) for the kernels of convolutions, and AdamW for all other weights.

A kernel moves along its momentum with all singular values set to about 1, so that rare directions
learn as fast as common ones. PyTorch's own Muon takes only matrices, and always computes in bf16.
"""

from typing import Any

import torch
from torch import Tensor, nn

from medloom.engine.adamw import AdamW

LEAST_CHANNELS = 4
ROUNDS = 3
QUINTIC = 3.4445, -4.7750, 2.0315
"""Jordan's polynomial, which lifts small singular values fast, and does not quite settle at 1."""


def is_kernel(weight: Tensor) -> bool:
    """Not a first layer's, nor a depthwise one, which have few directions to balance."""
    return weight.ndim >= 4 and min(weight.shape[:2]) >= LEAST_CHANNELS


def orthogonalised(matrix: Tensor) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    (a, b, c), x = QUINTIC, matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(AdamW):
    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        first = self.param_groups[0]["params"][0]
        is_sound = getattr(self, "found_inf", first.new_zeros(())) == 0
        for group in self.param_groups:
            for weight in filter(is_kernel, group["params"]):
                if weight.grad is not None:
                    self._move(weight, weight.grad, group, is_sound)
                    weight.grad = None  # so AdamW passes over it
        super().step()

    def _move(
        self, weight: nn.Parameter, gradient: Tensor, group: dict[str, Any], is_sound: Tensor
    ) -> None:
        if not (state := self.state[weight]):
            # AdamW's loader asks every state for its step.
            state |= {"step": torch.zeros(()), "momentum": torch.zeros_like(weight)}
        momentum, kept, lr = state["momentum"], group["betas"][0], group["lr"] * is_sound
        gradient = gradient.where(is_sound, momentum)
        ahead = gradient.lerp_(momentum.lerp_(gradient, 1 - kept), kept).movedim(1, -1)
        direction = orthogonalised(ahead.flatten(1)).reshape(ahead.shape).movedim(-1, 1)
        weight.addcmul_(direction.add_(weight, alpha=group["weight_decay"]), -lr)
