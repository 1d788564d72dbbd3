"""Each of an image's two views predicts the target's projection of the other."""

from typing import Any

import torch
from torch import Tensor, nn

from medloom.core import ranks
from medloom.core.tensors import concat_over_ranks
from medloom.engine.method import Batch, Scores
from medloom.methods.byol.collapse import CollapseWatch, collapse_figures
from medloom.methods.byol.network import Byol, view_loss
from medloom.methods.byol.settings import ByolConfig
from medloom.methods.image_pretraining import ImagePretraining
from medloom.networks.ops.norms import at_least_float32


class ByolTraining(ImagePretraining[ByolConfig]):
    paper = (
        'Grill et al., "Bootstrap Your Own Latent", NeurIPS 2020, arXiv:2006.07733. Chen and He, '
        '"Exploring Simple Siamese Representation Learning", CVPR 2021, arXiv:2011.10566.'
    )

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._watch = CollapseWatch()
        self._first_views: list[Tensor] = []
        """This step's projections, by micro-batch."""

    def with_heads(self, encoder: nn.Module, width: int) -> nn.Module:
        return Byol(encoder, self.config.heads, self.config.target_momentum is not None)

    def uses_batch_norm(self, model: nn.Module) -> bool:
        return True  # in the heads

    def begin(self, network: nn.Module) -> None:
        self._watch = CollapseWatch()  # the steps that timed the run do not count

    def losses(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        views = [batch["first"], batch["second"]]
        z, p, t = network([torch.cat(views)] if self.config.views_together else views)
        self._first_views.append(z.detach()[: len(views[0])])
        return {"loss": view_loss(p, t)}

    def after_update(self, network: nn.Module) -> Batch:
        assert isinstance(network, Byol)
        if self.config.target_momentum is not None:
            network.move_target(self.config.target_momentum)
        own = at_least_float32(torch.cat(self._first_views))
        self._first_views.clear()
        return {"projections": concat_over_ranks(own, ranks.gather(len(own)))}

    def figures(self, watched: Batch) -> Scores:
        figures = collapse_figures(watched["projections"])
        self._watch.see_spread(figures.get("spread", 1))
        return figures

    def see_constant_features(self) -> None:
        self._watch.see_constant_features()


TRAINING = ByolTraining
