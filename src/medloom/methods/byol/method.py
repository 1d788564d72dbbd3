"""Two random views of each image, a loss between them, and neighbours to show what was learnt."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from medloom.core import ranks
from medloom.core.console import note
from medloom.core.seeds import generator, torch_seed
from medloom.core.settings import Tree
from medloom.data.classes import UNCERTAIN
from medloom.data.images.prepared import PreparedImage
from medloom.engine.method import Batch, Scores, Validation
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.io.volume import Array
from medloom.methods import encoders
from medloom.methods.byol.collapse import CollapseWatch, collapse_figures
from medloom.methods.byol.network import Byol, view_loss
from medloom.methods.byol.settings import ByolConfig
from medloom.methods.image_samples import (
    image_sample,
    plan_views,
    random_views,
    set_up_for_training,
)
from medloom.methods.training import Training, TrainingData
from medloom.report.label_figures import case_picture
from medloom.report.page import Section
from medloom.tasks.features import are_alike, normalised
from medloom.tasks.intervals import with_interval
from medloom.tasks.label_metrics import Predictions
from medloom.tasks.probes import nearest_neighbours

KNN_SCORES = {"auroc": "kNN AUROC", "balanced_accuracy": "kNN balanced accuracy"}
MOST_VOTERS_PER_CASE = 50
"""Training images that are embedded for each validation image, which bounds the cost."""
MOST_CLASSES = 100
"""More sub-folders than this are patients rather than classes."""
SHOWN_IMAGES = 6


class ByolTraining(Training[ByolConfig, PreparedImage]):
    task = "encoder"
    dimensions = (2,)
    closing_validations = 1  # of the encoder as it began
    paper = (
        'Grill et al., "Bootstrap Your Own Latent", NeurIPS 2020, arXiv:2006.07733. Chen and He, '
        '"Exploring Simple Siamese Representation Learning", CVPR 2021, arXiv:2011.10566.'
    )

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._watch = CollapseWatch()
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

    def after_update(self, network: nn.Module) -> Scores:
        assert isinstance(network, Byol)
        if self.config.target_momentum is not None:
            network.move_target(self.config.target_momentum)
        figures = collapse_figures(torch.cat(ranks.gather(torch.cat(self._first_views).cpu())))
        self._first_views.clear()
        self._watch.see_spread(figures.get("spread", 1))
        return figures

    def validate(self, network: nn.Module, cases: Sequence[int]) -> Validation:
        embedder, images = encoders.embedder_for(network, self.info), self.data.val
        features = encoders.features_of(embedder, [images[case] for case in cases])
        if len({images[case].checked.facts.digest for case in cases}) > 1 and are_alike(features):
            self._watch.see_constant_features()
        if not (self._has_classes and (self._truths[1][cases] == 1).any()):
            return Validation({}, {case: {} for case in cases})
        train_truth, val_truth = self._truths
        voters = np.flatnonzero((train_truth != UNCERTAIN).any(1))
        per_case = min(MOST_VOTERS_PER_CASE, len(voters) / self.validation_size)
        voters = voters[encoders.spread_over(len(voters), math.ceil(per_case * len(cases)))]
        known = encoders.features_of(embedder, [self.data.train[case] for case in voters.tolist()])
        votes = nearest_neighbours(known, train_truth[voters], features, self.data.classes)
        scores = Predictions(self.data.classes, votes, val_truth[cases]).overall()
        names = [f"knn/{name}" for name in self.data.classes.names]
        return Validation(
            {f"knn_{name}": scores[name] for name in KNN_SCORES if name in scores},
            {
                case: dict(zip(names, own, strict=True))
                for case, own in zip(cases, votes.tolist(), strict=True)
            },
        )

    @property
    def _has_classes(self) -> bool:
        classes = self.data.classes
        return (1 if classes.multi_label else 2) <= len(classes.names) <= MOST_CLASSES

    @cached_property
    def _truths(self) -> list[Array]:
        parts = (self.data.train, self.data.val)
        return [self.data.classes.truth([own.checked.case for own in part]) for part in parts]

    def score_table(self, network: nn.Module, validation: Validation) -> list[dict[str, str]]:
        """Beside the same encoder as it began, without which a kNN score says little."""
        if not validation.scores:
            return []
        cases = list(validation.by_case)
        patients = [self.data.val[case].checked.case.patient_key for case in cases]
        before = self.validate(self._as_it_began(like=next(network.parameters())), cases)
        table = []
        for title, own in {"before pre-training": before, "after": validation}.items():
            votes = np.array([list(row.values()) for row in own.by_case.values()])
            whole = Predictions(self.data.classes, votes, self._truths[1][cases]).estimates(
                patients
            )[0]
            table.append(
                {"Encoder": title}
                | {text: with_interval(whole[name]) for name, text in KNN_SCORES.items()}
            )
        if ranks.is_first():
            first, last = (row[KNN_SCORES["auroc"]] for row in table)
            note(f"kNN AUROC: {first} before pre-training, {last} after.")
        return table

    def _as_it_began(self, like: Tensor) -> nn.Module:
        torch.manual_seed(torch_seed(self.config.seed, "weights"))
        network = super().build_network().to(like).eval()
        set_up_for_training(network, self.config)
        if self.init is None:
            encoders.estimate_batch_norm(encoders.embedder_for(network, self.info), self.data.train)
        return network

    def sections(self, network: nn.Module, validation: Validation) -> list[Section]:
        chosen = encoders.spread_over(self.train_size, SHOWN_IMAGES)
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
