"""Pre-training a 2D encoder on two views of each image: all but a method's heads and its loss."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from medloom.core.console import note
from medloom.core.seeds import generator, torch_seed
from medloom.core.settings import Tree
from medloom.data.preprocessing.images import CachedImage
from medloom.engine.batches import evenly_spaced
from medloom.engine.method import Batch, Validation
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.methods import encoders
from medloom.methods.image_samples import (
    VIEW_HOST_KEYS,
    image_sample,
    plan_views,
    random_views,
    set_up_for_training,
)
from medloom.methods.neighbours import Neighbours
from medloom.methods.settings import ImageRunConfig
from medloom.methods.training import Training, TrainingData
from medloom.networks.encoders.timm import feature_width
from medloom.report.label_figures import case_figure
from medloom.report.page import Section
from medloom.tasks.features import are_alike, normalised

SHOWN_IMAGES = 6


Config = TypeVar("Config", bound=ImageRunConfig)


class ImagePretraining(Training[Config, CachedImage]):
    """A batch holds the (B, C, H, W) views `first` and `second`. The model is the encoder alone."""

    task = "encoder"
    dimensions = (2,)
    on_host = VIEW_HOST_KEYS
    closing_validations = 1  # of the encoder as it began

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._neighbours = Neighbours(self.data)

    @abstractmethod
    def with_heads(self, encoder: nn.Module, width: int) -> nn.Module:
        """The network that trains. Its part `encoder` gives (B, `width`) features."""

    def see_constant_features(self) -> None:
        """Called when different validation images all get the same ones."""

    @staticmethod
    def network_for(info: ModelInfo) -> nn.Module:
        return nn.ModuleDict({"encoder": encoders.backbone_for(info)})

    @staticmethod
    def network_settings(init: ModelFolder) -> Tree:
        return {"backbone": init.info.settings["backbone"]}

    @staticmethod
    def plan(config: Config, data: TrainingData[CachedImage]) -> Tree:
        return plan_views(config, data.train)

    def build_network(self) -> nn.Module:
        encoder = super().build_network().get_submodule("encoder")
        network = self.with_heads(encoder, feature_width(encoder))
        set_up_for_training(network, self.config)
        return network

    def model_weights(self, network: nn.Module) -> dict[str, Tensor]:
        return network.get_submodule("encoder").state_dict(prefix="encoder.")

    def sample(self, case: int, rng: np.random.Generator) -> Batch:
        return image_sample(self.data.train[case], views=2, rng=rng)

    def augment(self, batch: Batch) -> Batch:
        first, second = (
            normalised(x, self.config.images) for x in random_views(batch, self.config)
        )
        return {"first": first, "second": second}

    def validate(self, network: nn.Module, cases: Sequence[int]) -> Validation:
        embedder = encoders.embedder_for(network, self.info)
        images = [self.data.val[case] for case in cases]
        features = encoders.features_of(embedder, images)
        if len({image.checked.stats.digest for image in images}) > 1 and are_alike(features):
            self.see_constant_features()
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
        chosen = evenly_spaced(self.train_size, SHOWN_IMAGES)
        samples = [self.sample(case, generator(0, "report", case)) for case in chosen]
        batch = default_collate(samples)
        views = random_views(batch | {"draws": batch["draws"].float()}, self.config)
        figures = [
            case_figure(image.checked.case.name, "", [image.preprocessed(), *pair.numpy()])
            for image, pair in zip(
                (self.data.train[case] for case in chosen), torch.stack(views, 1), strict=True
            )
        ]
        about = "An image and two of its views. The encoder learns to ignore what differs in them."
        return [Section("Views", about, figures=figures)]
