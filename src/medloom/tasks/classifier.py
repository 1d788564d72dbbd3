"""An encoder with a linear layer on its pooled features."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from medloom.io.volume import Array
from medloom.tasks.features import pooled


class Head(nn.Linear):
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
    def __init__(self, encoder: nn.Module, width: int, classes: int, multi_label: bool) -> None:
        super().__init__()
        self.encoder, self.head, self.multi_label = encoder, Head(width, classes), multi_label

    def forward(self, inputs: Tensor) -> Tensor:
        """Logits, (B, classes)."""
        return self.head(pooled(self.encoder(inputs)))

    @torch.no_grad()
    def probabilities(self, features: Sequence[Array] | Array) -> Array:
        """(N, classes), from the encoder's vectors."""
        stacked = np.reshape(features, (-1, self.head.in_features))
        logits = self.head(torch.from_numpy(stacked).to(self.head.weight)).cpu().double()
        return (logits.sigmoid() if self.multi_label else logits.softmax(1)).numpy()
