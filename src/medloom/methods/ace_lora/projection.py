"""From a tower's tokens to the space that both towers share."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.methods.ace_lora.settings import ProjectionSettings

NEW_WEIGHTS = 0.01
"""Of the usual first weights. Only the direction counts, and so little noise is soon outgrown."""


class Projection(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(
        self, inputs: int, settings: ProjectionSettings, tower: Literal["image", "text"]
    ) -> None:
        super().__init__()
        self.context, hidden = settings.context, (inputs + settings.width) // 2
        if tower == "text" and settings.text == "mlp":
            self.layers = nn.Sequential(
                nn.Linear(inputs, hidden, bias=False),
                nn.GELU(),
                nn.Linear(hidden, settings.width, bias=False),
            )
        else:
            has_bias = tower == "image" and settings.image_bias
            self.layers = nn.Sequential(nn.Linear(inputs, settings.width, bias=has_bias))
        self.requires_grad_(False)
        if settings.is_new:
            for weight in self.parameters():
                weight.mul_(NEW_WEIGHTS).requires_grad_()
        self.is_standardised = settings.is_new and tower == "image"
        if self.is_standardised:
            self.register_buffer("mean", torch.zeros(inputs))
            self.register_buffer("std", torch.ones(inputs))

    def mixed(self, states: Tensor, present: Tensor) -> Tensor:
        """Each of the (B, N, D) states, moved towards the mean of its sample's `present` ones."""
        shares = (present / present.sum(1, keepdim=True))[..., None]
        return torch.lerp(states, (shares * states).sum(1, keepdim=True), self.context)

    def standardise(self, first_tokens: Tensor) -> None:
        """One domain's images look much alike to a general encoder; this spreads them out."""
        std = first_tokens.std(0, correction=0)
        self.mean.copy_(first_tokens.mean(0))
        self.std.copy_(std + (0.1 * std.mean() or 1))

    def forward(self, states: Tensor, present: Tensor) -> Tensor:
        """From (B, N, D) to (B, N, E) of length 1, in at least float32."""
        with torch.autocast(states.device.type, enabled=False):
            x = states.to(torch.promote_types(states.dtype, torch.float32))
            x = self.mixed(x, present) if self.context else x
            x = (x - self.mean) / self.std if self.is_standardised else x
            return F.normalize(self.layers(x), dim=-1)
