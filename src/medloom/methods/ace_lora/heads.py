"""What follows each tower: a projection into the joint embedding space, and a hypergraph head."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.core.errors import UserError
from medloom.core.tensors import to_device, to_device_of
from medloom.methods.ace_lora.settings import (
    HypergraphSettings,
    NewProjectionSettings,
    ProjectionSettings,
)

NEGATIVE_SLOPE = 0.2
INIT_SCALE = 0.01
"""The factor on the default initialisation, whose noise would otherwise outlast a short run."""


def projections(
    image_width: int,
    side: int,
    text_width: int,
    settings: ProjectionSettings | NewProjectionSettings,
) -> tuple[nn.Module, nn.Module]:
    """Returns the image and text projections, from (B, N, D) states to (B, N, E) tokens."""
    if isinstance(settings, NewProjectionSettings):
        image = NewImageProjection(image_width, side, settings)
        return image, NewTextProjection(text_width, settings)
    linear = partial(nn.Linear, bias=False)
    width, hidden = settings.width, (text_width + settings.width) // 2
    text = (
        BaseProjection(linear(text_width, hidden), nn.GELU(), linear(hidden, width))
        if settings.text == "mlp"
        else BaseProjection(linear(text_width, width))
    )
    return BaseProjection(nn.Linear(image_width, width, settings.image_bias)), text


class BaseProjection(nn.Module):
    """open_clip's frozen projection, applied to every token and not only to the class token."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers).requires_grad_(False)

    def forward(self, states: Tensor, present: Tensor) -> Tensor:
        return self.layers(states)


class NewTextProjection(nn.Module):
    """Moves each token towards the mean token, which is a sentence encoder's embedding."""

    def __init__(self, inputs: int, settings: NewProjectionSettings) -> None:
        super().__init__()
        self.weight, self.context = _small_weights(settings.width, inputs), settings.context

    def forward(self, states: Tensor, present: Tensor) -> Tensor:
        tokens, weights = states @ self.weight.T, present / present.sum(1, keepdim=True)
        return torch.lerp(tokens, (weights[..., None] * tokens).sum(1, keepdim=True), self.context)


class NewImageProjection(nn.Module):
    """Projects each region of the image with a separate matrix, since X-rays are framed alike.

    The mean of the patches replaces the class token, which says little in a truncated tower.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, inputs: int, side: int, settings: NewProjectionSettings) -> None:
        """An image has `side` × `side` patches."""
        super().__init__()
        if settings.regions > side:
            raise UserError(f"base.projection.regions can be at most {side} at this images.size.")
        self.settings, count = settings, settings.regions**2
        bands = [index * settings.regions // side for index in range(side)]
        self.patch_regions = [row * settings.regions + column for row in bands for column in bands]
        self.weight = _small_weights(count, settings.width, inputs)
        self.register_buffer("mean", torch.zeros(count, inputs))
        self.register_buffer("std", torch.ones(count, inputs))

    def _membership(self, like: Tensor) -> Tensor:
        """Returns a one-hot (patches, regions) matrix. Indexing's gradient is not deterministic."""
        return to_device_of(torch.eye(len(self.weight))[self.patch_regions], like)

    def by_region(self, states: Tensor) -> Tensor:
        """Returns each region's mean state, (B, regions, D)."""
        membership = self._membership(states)
        return (membership / membership.sum(0)).T @ states[:, 1:]

    def standardise(self, by_region: Tensor) -> None:
        """Spreads out one domain's images, which look much alike to a general-purpose encoder."""
        std = by_region.std(0, correction=0)
        self.mean.copy_(by_region.mean(0))
        self.std.copy_(std + (0.1 * std.mean() or 1))

    def forward(self, states: Tensor, present: Tensor) -> Tensor:
        scaled = len(self.weight) * self.weight / self.std[:, None]
        weights = torch.einsum("nr,red->ned", self._membership(states), scaled)
        centred = states[:, 1:] - self.mean[to_device(self.patch_regions, states.device)]
        patches = torch.einsum("bnd,ned->bne", centred, weights)
        pooled = patches.mean(1, keepdim=True)
        tokens = torch.cat([pooled, torch.lerp(patches, pooled, self.settings.context)], dim=1)
        first_axis = to_device_of(torch.eye(1, self.settings.width), tokens)
        return tokens + self.settings.offset * first_axis


def _small_weights(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-1, 1) * INIT_SCALE / shape[-1] ** 0.5)


class Adapter(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, hidden), nn.Linear(hidden, width)
        for layer in (self.down, self.up):
            nn.init.kaiming_normal_(layer.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.up(F.leaky_relu(self.down(x), NEGATIVE_SLOPE))

    @torch.no_grad()
    def start_as_identity(self) -> None:
        """Becomes the identity in the first hidden/2 dimensions: f(x) − f(−x) = (1 + slope)·x."""
        kept = torch.eye(self.down.out_features // 2, self.down.in_features)
        both = torch.cat([kept, -kept])
        self.down.weight.copy_(both)
        self.up.weight.copy_(both.T / (1 + NEGATIVE_SLOPE))
        self.down.bias.zero_()
        self.up.bias.zero_()


class HypergraphHead(nn.Module):
    """Enriches the class token with the tokens that it attends to, and with their neighbours.

    It computes row 0 of node(Hᵀ·edge(H·X)), building only the k + 1 hyperedges that reach that row.
    """

    def __init__(self, width: int, settings: HypergraphSettings) -> None:
        super().__init__()
        self.edge, self.node = Adapter(width, settings.width), Adapter(width, settings.width)
        self.settings = settings
        if settings.start == "identity":
            self.edge.start_as_identity()
            self.node.start_as_identity()

    def forward(self, tokens: Tensor, attention: Tensor, present: Tensor) -> Tensor:
        """Pools (B, N, E) tokens to (B, E). `network.Tokens` describes the arguments."""
        samples = torch.arange(tokens.shape[0], device=tokens.device)[:, None]
        indices = torch.arange(tokens.shape[1], device=tokens.device)
        candidates = present & (indices > 0)
        weights, chosen = softmax_top_k(attention, candidates, self.settings.attended)  # (B, k)

        # The averaged prompts of a class do not have unit length.
        directions = F.normalize(tokens, dim=-1)
        # These are the cosines up to a constant in each row, which affects neither top-k nor the
        # softmax. Computing them from differences keeps similar tokens from rounding to ties.
        offsets = directions - directions[:, :1]
        cosines = offsets[samples, chosen] @ offsets.mT - offsets.square().sum(-1)[:, None] / 2
        others = candidates[:, None] & (indices != chosen[..., None])  # (B, k, N)
        affinities, neighbours = softmax_top_k(cosines, others, self.settings.neighbours)

        first, hubs, weights = tokens[:, :1], tokens[samples, chosen], weights[..., None]
        neighbourhoods = (affinities[..., None] * tokens[samples[..., None], neighbours]).sum(2)
        first_edge = self.edge(first[:, 0] + (weights * hubs).sum(1))
        hub_edges = self.edge(hubs + weights * first + neighbourhoods)  # (B, k, E)
        return self.node(first_edge + (weights * hub_edges).sum(1))


class NoHead(nn.Module):
    def forward(self, tokens: Tensor, attention: Tensor, present: Tensor) -> Tensor:
        return tokens[:, 0]


def softmax_top_k(scores: Tensor, allowed: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Returns the softmax of the top k allowed scores, padded with zeros, and their indices."""
    masked = scores.masked_fill(~allowed, torch.finfo(scores.dtype).min)
    best, indices = masked.topk(min(k, scores.shape[-1]))
    return best.softmax(-1) * allowed.gather(-1, indices), indices
