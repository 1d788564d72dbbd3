"""Two random views of each image, a loss between them, and neighbours to show what was learnt."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from medloom.core import ranks
from medloom.core.collectives import concatenated
from medloom.core.console import note
from medloom.core.seeds import generator, torch_seed
from medloom.core.settings import Tree
from medloom.data.images.prepared import PreparedImage
from medloom.engine.batches import spread_over
from medloom.engine.method import Batch, Scores, Validation
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.methods import encoders
from medloom.methods.byol.collapse import CollapseWatch, collapse_figures
from medloom.methods.byol.neighbours import Neighbours
from medloom.methods.byol.network import Byol, view_loss
from medloom.methods.byol.settings import ByolConfig
from medloom.methods.image_samples import (
    VIEW_DRAWS,
    image_sample,
    plan_views,
    random_views,
    set_up_for_training,
)
from medloom.methods.training import Training, TrainingData
from medloom.networks.norms import at_least_float32
from medloom.report.label_figures import case_picture
from medloom.report.page import Section
from medloom.tasks.features import are_alike, normalised

SHOWN_IMAGES = 6


class ByolTraining(Training[ByolConfig, PreparedImage]):
    task = "encoder"
    dimensions = (2,)
    on_host = VIEW_DRAWS
    closing_validations = 1  # of the encoder as it began
    paper = (
        'Grill et al., "Bootstrap Your Own Latent", NeurIPS 2020, arXiv:2006.07733. Chen and He, '
        '"Exploring Simple Siamese Representation Learning", CVPR 2021, arXiv:2011.10566.'
    )

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._watch, self._neighbours = CollapseWatch(), Neighbours(self.data)
        self._first_views: list[Tensor] = []
        """This step's projections, by micro-batch."""

    @staticmethod
    def network_for(info: ModelInfo) -> nn.Module:
        return nn.ModuleDict({"encoder": encoders.backbone_for(info)})

    @staticmethod
    def network_settings(init: ModelFolder) -> Tree:
        return {"backbone": init.info.settings["backbone"]}

    @staticmethod
    def plan(config: ByolConfig, data: TrainingData[PreparedImage]) -> Tree:
        return plan_views(config, data.train)

    def build_network(self) -> nn.Module:
        encoder = super().build_network().get_submodule("encoder")
        network = Byol(encoder, self.config.heads, self.config.target_momentum is not None)
        set_up_for_training(network, self.config)
        return network

    def uses_batch_norm(self, model: nn.Module) -> bool:
        return True  # in the heads

    def model_weights(self, network: nn.Module) -> dict[str, Tensor]:
        return network.get_submodule("encoder").state_dict(prefix="encoder.")

    def begin(self, network: nn.Module) -> None:
        self._watch = CollapseWatch()  # the steps that timed the run do not count

    def sample(self, case: int, rng: np.random.Generator) -> Batch:
        return image_sample(self.data.train[case], views=2, rng=rng)

    def augment(self, batch: Batch) -> Batch:
        first, second = (
            normalised(x, self.config.images) for x in random_views(batch, self.config)
        )
        return {"first": first, "second": second}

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
        return {"projections": concatenated(own, ranks.gather(len(own)))}

    def figures(self, watched: Batch) -> Scores:
        figures = collapse_figures(watched["projections"])
        self._watch.see_spread(figures.get("spread", 1))
        return figures

    def validate(self, network: nn.Module, cases: Sequence[int]) -> Validation:
        embedder = encoders.embedder_for(network, self.info)
        images = [self.data.val[case] for case in cases]
        features = encoders.features_of(embedder, images)
        if len({image.checked.facts.digest for image in images}) > 1 and are_alike(features):
            self._watch.see_constant_features()
        return self._neighbours.validate(embedder, cases, features)

    def score_table(self, network: nn.Module, validation: Validation) -> list[dict[str, str]]:
        """Beside the same encoder as it began, without which a kNN score says little."""
        if not validation.scores:
            return []
        began = self._as_it_began(like=next(network.parameters()))
        before, after = map(
            self._neighbours.with_intervals,
            (self.validate(began, list(validation.by_case)), validation),
        )
        note(f"kNN AUROC: {before['kNN AUROC']} before pre-training, {after['kNN AUROC']} after.")
        return [{"Encoder": "before pre-training"} | before, {"Encoder": "after"} | after]

    def _as_it_began(self, like: Tensor) -> nn.Module:
        torch.manual_seed(torch_seed(self.config.seed, "weights"))
        network = super().build_network().to(like).eval()
        set_up_for_training(network, self.config)
        if self.init is None:
            encoders.estimate_batch_norm(encoders.embedder_for(network, self.info), self.data.train)
        return network

    def sections(self, network: nn.Module, validation: Validation) -> list[Section]:
        chosen = spread_over(self.train_size, SHOWN_IMAGES)
        samples = [self.sample(case, generator(0, "report", case)) for case in chosen]
        batch = default_collate(samples)
        views = random_views(batch | {"draws": batch["draws"].float()}, self.config)
        pictures = [
            case_picture(image.checked.case.name, "", [image.whole(), *pair.numpy()])
            for image, pair in zip(
                (self.data.train[case] for case in chosen), torch.stack(views, 1), strict=True
            )
        ]
        about = "An image and two of its views. The encoder learns to ignore what differs in them."
        return [Section("Views", about, pictures=pictures)]


TRAINING = ByolTraining
