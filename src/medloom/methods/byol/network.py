"""BYOL (Grill et al., 2020, arXiv:2006.07733) and SimSiam (Chen and He, 2021, arXiv:2011.10566)."""

from collections import OrderedDict
from collections.abc import Sequence
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.methods.byol.settings import HeadSettings
from medloom.networks.encoders.timm import feature_width
from medloom.networks.ops.norms import at_least_float32


def _layer(inputs: int, outputs: int, bias: bool) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs, bias), nn.BatchNorm1d(outputs), nn.ReLU(inplace=True)]


def _two_layers(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(*_layer(inputs, hidden, bias=True), nn.Linear(hidden, outputs))


def _three_layers(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        *_layer(inputs, hidden, bias=False),
        *_layer(hidden, hidden, bias=False),
        nn.Linear(hidden, outputs, bias=False),
        nn.BatchNorm1d(outputs, affine=False),
    )


class Byol(nn.Module):
    """Without a target network it is SimSiam. Nothing else differs."""

    def __init__(self, encoder: nn.Module, heads: HeadSettings, with_target: bool) -> None:
        super().__init__()
        projector = _two_layers if heads.projector_layers == 2 else _three_layers
        self.encoder = encoder
        self.projector = projector(feature_width(encoder), heads.hidden_width, heads.width)
        self.predictor = _two_layers(heads.width, heads.predictor_width, heads.width)
        # As published, the target stays in training mode: it normalises by the batch.
        self.target = deepcopy(self._online()).requires_grad_(False) if with_target else None

    def _online(self) -> nn.Sequential:
        return nn.Sequential(OrderedDict(encoder=self.encoder, projector=self.projector))

    def forward(self, passes: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Projections, predictions and targets, each (2·B, E): the first views, then the second.

        With one pass a view, batch norm never sees both views of an image.
        """
        # The target goes first, while no activations are held for the gradient.
        targets = [self.target(views) for views in passes] if self.target else None
        projections = [self.projector(self.encoder(views)) for views in passes]
        z, p = torch.cat(projections), torch.cat([self.predictor(own) for own in projections])
        # SimSiam's second pass would repeat the first. Without the detach, the features collapse.
        return z, p, torch.cat(targets) if targets else z.detach()

    @torch.no_grad()
    def move_target(self, momentum: float) -> None:
        """Weights follow the online ones; running statistics do not."""
        assert self.target is not None
        ours, theirs = list(self.target.parameters()), list(self._online().parameters())
        torch._foreach_lerp_(ours, theirs, 1 - momentum)  # type: ignore[arg-type]


def view_loss(predictions: Tensor, targets: Tensor) -> Tensor:
    """Summed over images: 2 − 2·cos of each view's prediction and the other view's target."""
    p, t = (F.normalize(at_least_float32(own), dim=1) for own in (predictions, targets))
    return (2 - 2 * (p * t.roll(len(t) // 2, 0)).sum(1)).sum()
