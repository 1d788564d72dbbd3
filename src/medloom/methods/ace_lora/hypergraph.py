"""The head that enriches the class token with the tokens it attends to, and with their like."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.methods.ace_lora.settings import HypergraphSettings

SLOPE = 0.2


class Adapter(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, hidden), nn.Linear(hidden, width)
        for layer in (self.down, self.up):
            nn.init.kaiming_normal_(layer.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.up(F.leaky_relu(self.down(x), SLOPE))

    @torch.no_grad()
    def start_as_identity(self) -> None:
        """In the first hidden/2 dimensions, since f(x) − f(−x) = (1 + slope)·x."""
        kept = torch.eye(self.down.out_features // 2, self.down.in_features)
        both = torch.cat([kept, -kept])
        self.down.weight.copy_(both)
        self.up.weight.copy_(both.T / (1 + SLOPE))
        self.down.bias.zero_()
        self.up.bias.zero_()


class HypergraphHead(nn.Module):
    """Row 0 of node(Hᵀ·edge(H·X)). Only k + 1 hyperedges reach that row, so only they are built."""

    def __init__(self, width: int, settings: HypergraphSettings) -> None:
        super().__init__()
        self.edge, self.node = Adapter(width, settings.width), Adapter(width, settings.width)
        self.settings = settings
        if settings.start == "identity":
            self.edge.start_as_identity()
            self.node.start_as_identity()

    def forward(self, tokens: Tensor, attention: Tensor, present: Tensor) -> Tensor:
        """From (B, N, E) tokens to (B, E). `attention` is the class token's, and `present` marks
        the tokens that may be chosen; both are (B, N).
        """
        samples = torch.arange(tokens.shape[0], device=tokens.device)[:, None]
        places = torch.arange(tokens.shape[1], device=tokens.device)
        candidates = present & (places > 0)
        weights, chosen = strongest(attention, candidates, self.settings.attended)  # (B, k)

        # A class's averaged prompts are not of length 1.
        directions = F.normalize(tokens, dim=-1)
        # The cosines but for a constant in each row, which neither the choice nor the softmax
        # sees. Taken from differences, those of tokens that are much alike do not round to ties.
        apart = directions - directions[:, :1]
        cosines = apart[samples, chosen] @ apart.mT - apart.square().sum(-1)[:, None] / 2
        others = candidates[:, None] & (places != chosen[..., None])  # (B, k, N)
        nearness, neighbours = strongest(cosines, others, self.settings.neighbours)  # (B, k, k)

        first, hubs, weights = tokens[:, :1], tokens[samples, chosen], weights[..., None]
        around = (nearness[..., None] * tokens[samples[..., None], neighbours]).sum(2)
        first_edge = self.edge(first[:, 0] + (weights * hubs).sum(1))
        hub_edges = self.edge(hubs + weights * first + around)  # (B, k, E)
        return self.node(first_edge + (weights * hub_edges).sum(1))


class NoHead(nn.Module):
    def forward(self, tokens: Tensor, attention: Tensor, present: Tensor) -> Tensor:
        return tokens[:, 0]


def strongest(scores: Tensor, allowed: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The softmax of the k highest allowed scores, and their places. Any that lack weigh 0."""
    masked = scores.masked_fill(~allowed, torch.finfo(scores.dtype).min)
    best, places = masked.topk(min(k, scores.shape[-1]))
    return best.softmax(-1) * allowed.gather(-1, places), places
