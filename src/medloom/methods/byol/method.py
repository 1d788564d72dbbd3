"""BYOL (Grill et al., 2020, arXiv:2006.07733) and SimSiam (Chen and He, 2021, arXiv:2011.10566).

Each of an image's two views predicts the target network's projection of the other.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.core import ranks
from medloom.core.console import warn
from medloom.core.tensors import concat_over_ranks
from medloom.engine.method import Batch, Scores
from medloom.methods.byol.hidden_layer import HiddenLayer
from medloom.methods.byol.settings import ByolConfig, HeadSettings
from medloom.methods.image_training import ImagePretraining
from medloom.networks.encoders.image import feature_width
from medloom.networks.ops.norms import at_least_float32

MIN_SPREAD = 0.1
PATIENCE_STEPS = 50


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

    def __init__(
        self,
        encoder: nn.Module,
        heads: HeadSettings,
        with_target: bool,
        hidden_layer: HiddenLayer | None = None,
    ) -> None:
        super().__init__()
        projector = _two_layers if heads.projector_layers == 2 else _three_layers
        self.encoder, self.hidden_layer = encoder, hidden_layer
        width = hidden_layer.width(encoder) if hidden_layer else feature_width(encoder)
        self.projector = projector(width, heads.hidden_width, heads.width)
        self.predictor = _two_layers(heads.width, heads.predictor_width, heads.width)
        # As published, the target stays in training mode, so it uses batch statistics.
        self.target = deepcopy(self._online()).requires_grad_(False) if with_target else None

    def _online(self) -> nn.Sequential:
        return nn.Sequential(OrderedDict(encoder=self.encoder, projector=self.projector))

    def _project(self, branch: nn.Module, views: Tensor) -> Tensor:
        encoder, projector = map(branch.get_submodule, ("encoder", "projector"))
        return projector(self.hidden_layer(encoder, views) if self.hidden_layer else encoder(views))

    def forward(self, passes: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Returns projections, predictions and targets, each (2·B, E), with the first views first.

        With one pass per view, batch norm never sees both views of an image.
        """
        # The target runs first, while no activations are stored for the backward pass.
        targets = [self._project(self.target, views) for views in passes] if self.target else None
        projections = [self._project(self, views) for views in passes]
        z, p = torch.cat(projections), torch.cat([self.predictor(view) for view in projections])
        # SimSiam's second pass would repeat the first. Without the detach, the features collapse.
        return z, p, torch.cat(targets) if targets else z.detach()

    @torch.no_grad()
    def move_target(self, momentum: float) -> None:
        """Applies the EMA update to the target's parameters, but not to its running statistics."""
        assert self.target is not None
        target, online = list(self.target.parameters()), list(self._online().parameters())
        torch._foreach_lerp_(target, online, 1 - momentum)  # type: ignore[arg-type]


def view_loss(predictions: Tensor, targets: Tensor) -> Tensor:
    """Sums 2 − 2·cos of each view's prediction and the other view's target over all images."""
    p, t = (F.normalize(at_least_float32(x), dim=1) for x in (predictions, targets))
    return (2 - 2 * (p * t.roll(len(t) // 2, 0)).sum(1)).sum()


class ByolTraining(ImagePretraining[ByolConfig]):
    paper = (
        'Grill et al., "Bootstrap Your Own Latent", NeurIPS 2020, arXiv:2006.07733. Chen and He, '
        '"Exploring Simple Siamese Representation Learning", CVPR 2021, arXiv:2011.10566.'
    )

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._monitor = CollapseMonitor()
        self._first_views: list[Tensor] = []
        """The projections of this step's first views, for each micro-batch."""

    def with_heads(self, encoder: nn.Module, width: int) -> nn.Module:
        config, shape = self.config, (self.info.channels, *[self.config.images.size] * 2)
        layer = HiddenLayer(config.hidden_layer, shape) if config.hidden_layer else None
        return Byol(encoder, config.heads, config.target_momentum is not None, layer)

    def describe(self) -> dict[str, str]:
        if not (name := self.config.hidden_layer):
            return super().describe()
        return super().describe() | {"hidden layer": f"{name}; the later layers are not trained"}

    def uses_batch_norm(self, model: nn.Module) -> bool:
        return True  # in the heads

    def begin(self, network: nn.Module) -> None:
        self._monitor = CollapseMonitor()  # the steps that timed the run do not count

    def losses(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        views = [batch["first"], batch["second"]]
        z, p, t = network([torch.cat(views)] if self.config.views_together else views)
        self._first_views.append(z.detach()[: len(views[0])])
        return {"loss": view_loss(p, t)}

    def after_update(self, network: nn.Module) -> Batch:
        assert isinstance(network, Byol)
        if self.config.target_momentum is not None:
            network.move_target(self.config.target_momentum)
        projections = at_least_float32(torch.cat(self._first_views))
        self._first_views.clear()
        return {"projections": concat_over_ranks(projections, ranks.gather(len(projections)))}

    def figures(self, watched: Batch) -> Scores:
        metrics = collapse_metrics(watched["projections"])
        self._monitor.record_spread(metrics.get("spread", 1))
        return metrics

    def see_constant_features(self) -> None:
        self._monitor.see_constant_features()


def collapse_metrics(projections: Tensor) -> Scores:
    """Measures the collapse of a (B, E) batch, which the loss cannot: a constant output scores 0.

    `spread` is 1 for evenly spread directions and 0 for a constant output. `rank` is the effective
    rank, which is about the number of directions in use.
    """
    if not projections.isfinite().all():
        return {}
    directions = F.normalize(projections.double(), dim=1)
    spread = math.sqrt(directions.shape[1]) * directions.std(0).mean()
    singular_values = torch.linalg.svdvals(directions - directions.mean(0))
    rank = torch.special.entr(F.normalize(singular_values, p=1, dim=0)).sum().exp()
    return {"spread": float(spread), "rank": float(rank)}


class CollapseMonitor:
    """Warns once if the features collapse."""

    def __init__(self) -> None:
        self.low_steps, self.warned = 0, False

    def record_spread(self, spread: float) -> None:
        self.low_steps = self.low_steps + 1 if spread < MIN_SPREAD else 0
        if self.low_steps == PATIENCE_STEPS:
            self._warn(f"`spread` has been under {MIN_SPREAD} for {PATIENCE_STEPS} steps")

    def see_constant_features(self) -> None:
        # Early in training, lagging running statistics can cause this without a collapse.
        if self.low_steps:
            self._warn("every validation image gives the same features")

    def _warn(self, sign: str) -> None:
        if not self.warned:
            warn(
                f"the features have collapsed: {sign}, so the encoder cannot tell images apart. "
                "Start a new run with a lower optimizer.lr or a larger --batch-size."
            )
        self.warned = True


TRAINING = ByolTraining
