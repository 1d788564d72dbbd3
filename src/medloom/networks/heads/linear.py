"""Heads on pooled features: a linear layer for labels, and a small perceptron."""

from typing import Any

import torch
from torch import Tensor, nn

from medloom.io.volume import Array
from medloom.networks.encoders.base import Encoder


class LinearHead(nn.Linear):
    """A linear layer on features less `mean`, over `std`. Only a probe sets those two."""

    mean: Tensor
    std: Tensor

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes)
        # A random head would first push a pretrained encoder the wrong way.
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))

    @torch.no_grad()
    def standardise(self, features: Array) -> None:
        """Takes the mean and deviation of (N, width) features; rare ones are not blown up."""
        std = features.std(0)
        self.mean.copy_(torch.from_numpy(features.mean(0)))
        self.std.copy_(torch.from_numpy(std + (0.1 * std.mean() or 1)))

    def forward(self, features: Tensor) -> Tensor:
        # In half precision, close cases would tie.
        with torch.autocast(features.device.type, enabled=False):
            return super().forward((features - self.mean) / self.std)


class Classifier(nn.Module):
    def __init__(self, encoder: Encoder[Any], outputs: int) -> None:
        super().__init__()
        self.encoder, self._pooled = encoder.module, encoder.pooled
        self.head = LinearHead(encoder.pooled_width, outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        """Returns (B, outputs) logits."""
        return self.head(self._pooled(inputs))


def mlp(inputs: int, hidden: int, outputs: int, last_gelu: bool = True) -> nn.Sequential:
    last = nn.GELU() if last_gelu else nn.Identity()
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs), last)
