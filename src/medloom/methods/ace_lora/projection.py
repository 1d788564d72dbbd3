"""From a tower's (B, N, D) states to (B, N, E) tokens in the space that both towers share."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from medloom.core.errors import UserError
from medloom.core.tensors import to_device, to_device_of
from medloom.methods.ace_lora.settings import NewProjectionSettings, ProjectionSettings

FIRST_WEIGHTS = 0.01
"""Of the usual ones. Their noise would otherwise outlast a short run."""


def projections(
    vit: Any, text_width: int, settings: ProjectionSettings | NewProjectionSettings
) -> tuple[nn.Module, nn.Module]:
    """The image tower's, and the text tower's."""
    if isinstance(settings, NewProjectionSettings):
        image = NewImageProjection(vit.embed_dim, vit.patch_embed.grid_size[0], settings)
        return image, NewTextProjection(text_width, settings)
    linear = partial(nn.Linear, bias=False)
    width, hidden = settings.width, (text_width + settings.width) // 2
    text = (
        BaseProjection(linear(text_width, hidden), nn.GELU(), linear(hidden, width))
        if settings.text == "mlp"
        else BaseProjection(linear(text_width, width))
    )
    return BaseProjection(nn.Linear(vit.embed_dim, width, settings.image_bias)), text


class BaseProjection(nn.Module):
    """open_clip's, frozen, on every token and not only on the class token."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers).requires_grad_(False)

    def forward(self, states: Tensor, present: Tensor) -> Tensor:
        return self.layers(states)


class NewTextProjection(nn.Module):
    """A sentence encoder's meaning is in the mean of its tokens, so each is drawn to that."""

    def __init__(self, inputs: int, settings: NewProjectionSettings) -> None:
        super().__init__()
        self.weight, self.context = _first_weights(settings.width, inputs), settings.context

    def forward(self, states: Tensor, present: Tensor) -> Tensor:
        tokens, shares = states @ self.weight.T, present / present.sum(1, keepdim=True)
        return torch.lerp(tokens, (shares[..., None] * tokens).sum(1, keepdim=True), self.context)


class NewImageProjection(nn.Module):
    """Each region of the image has a matrix of its own, since X-rays are framed alike.

    The patches' mean takes the place of the class token, which a cut tower has not yet filled.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, inputs: int, side: int, settings: NewProjectionSettings) -> None:
        """An image has `side` × `side` patches."""
        super().__init__()
        if settings.regions > side:
            raise UserError(f"base.projection.regions can be at most {side} at this images.size.")
        self.settings, count = settings, settings.regions**2
        line = [place * settings.regions // side for place in range(side)]
        self.region_of = [row * settings.regions + column for row in line for column in line]
        self.weight = _first_weights(count, settings.width, inputs)
        self.register_buffer("mean", torch.zeros(count, inputs))
        self.register_buffer("std", torch.ones(count, inputs))

    def _members(self, like: Tensor) -> Tensor:
        """(patches, regions) of 0 and 1. Indexing's gradient adds in an order that varies."""
        return to_device_of(torch.eye(len(self.weight))[self.region_of], like)

    def by_region(self, states: Tensor) -> Tensor:
        """Each region's mean state, (B, regions, D)."""
        members = self._members(states)
        return (members / members.sum(0)).T @ states[:, 1:]

    def standardise(self, by_region: Tensor) -> None:
        """One domain's images look much alike to a general encoder; this spreads them out."""
        std = by_region.std(0, correction=0)
        self.mean.copy_(by_region.mean(0))
        self.std.copy_(std + (0.1 * std.mean() or 1))

    def forward(self, states: Tensor, present: Tensor) -> Tensor:
        scaled = len(self.weight) * self.weight / self.std[:, None]
        weights = torch.einsum("nr,red->ned", self._members(states), scaled)
        centred = states[:, 1:] - self.mean[to_device(self.region_of, states.device)]
        patches = torch.einsum("bnd,ned->bne", centred, weights)
        whole = patches.mean(1, keepdim=True)
        tokens = torch.cat([whole, torch.lerp(patches, whole, self.settings.context)], dim=1)
        return tokens + self.settings.offset * to_device_of(
            torch.eye(1, self.settings.width), tokens
        )


def _first_weights(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-1, 1) * FIRST_WEIGHTS / shape[-1] ** 0.5)
