"""Pre-training a 2D encoder on two views of each image: all but a method's heads and its loss."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from medloom.core.console import note
from medloom.core.seeds import generator, torch_seed
from medloom.core.settings import Tree
from medloom.data.preprocessing.images import CachedImage
from medloom.data.preprocessing.resize import Resize, normalise_images
from medloom.data.training_data import TrainingData
from medloom.engine.batches import evenly_spaced
from medloom.engine.method import Batch, Validation
from medloom.inference.predictor import embed_cached
from medloom.io.model_folder import ModelInfo
from medloom.methods.base import Training
from medloom.methods.image_samples import (
    VIEW_HOST_KEYS,
    describe_views,
    image_sample,
    plan_views,
    random_views,
)
from medloom.methods.settings import ImageRunConfig
from medloom.networks.encoders.families import encoder_of
from medloom.networks.encoders.timm import TimmEncoder
from medloom.report.label_figures import case_figure
from medloom.report.page import Section
from medloom.tasks.embedding.knn import knn_with_intervals, validate_knn
from medloom.tasks.embedding.probes import are_alike, estimate_batch_norm
from medloom.tasks.embedding.task import Embedding

SHOWN_IMAGES = 6


Config = TypeVar("Config", bound=ImageRunConfig)


class ImagePretraining(Training[Config, CachedImage]):
    """A batch holds the (B, C, H, W) views `first` and `second`. The model is the encoder alone."""

    task, preprocessors, encoders = Embedding, (Resize,), (TimmEncoder,)
    on_host = VIEW_HOST_KEYS
    closing_validations = 1  # of the encoder as it began

    @abstractmethod
    def with_heads(self, encoder: nn.Module, width: int) -> nn.Module:
        """The network that trains. Its part `encoder` gives (B, `width`) features."""

    def see_constant_features(self) -> None:
        """Called when different validation images all get the same ones."""

    @staticmethod
    def network_for(info: ModelInfo) -> nn.Module:
        return nn.ModuleDict({"encoder": encoder_of(info).module})

    @staticmethod
    def plan(config: Config, data: TrainingData[CachedImage]) -> Tree:
        return plan_views(config, data.train)

    def build_network(self) -> nn.Module:
        encoder = encoder_of(self.info, self.first_network()[0])
        network = self.with_heads(encoder.module, encoder.pooled_width)
        encoder.set_up_for_training(network, self.config.recompute)
        return network

    def describe(self) -> dict[str, str]:
        return describe_views(self.config.views)

    def model_weights(self, network: nn.Module) -> dict[str, Tensor]:
        return network.get_submodule("encoder").state_dict(prefix="encoder.")

    def sample(self, case: int, rng: np.random.Generator) -> Batch:
        return image_sample(self.data.train[case], views=2, rng=rng)

    def augment(self, batch: Batch) -> Batch:
        first, second = (
            normalise_images(x, self.config.images) for x in random_views(batch, self.config)
        )
        return {"first": first, "second": second}

    def validate(self, network: nn.Module, cases: Sequence[int]) -> Validation:
        model, images = self.as_model(network), [self.data.val[case] for case in cases]
        features = embed_cached(model, images)
        if len({image.checked.stats.digest for image in images}) > 1 and are_alike(features):
            self.see_constant_features()
        return validate_knn(model, self.data, cases, features)

    def score_table(self, network: nn.Module, validation: Validation) -> list[dict[str, str]]:
        """It also scores the encoder as it was initialised; a kNN score alone says little."""
        if not validation.scores:
            return []
        torch.manual_seed(torch_seed(self.config.seed, "weights"))
        initial = super().build_network().to(next(network.parameters())).eval()
        if self.init is None:
            estimate_batch_norm(self.as_model(initial), self.data.train)
        before = knn_with_intervals(self.data, self.validate(initial, list(validation.by_case)))
        after = knn_with_intervals(self.data, validation)
        note(f"kNN AUROC: {before['kNN AUROC']} before pre-training, {after['kNN AUROC']} after.")
        return [{"Encoder": "before pre-training"} | before, {"Encoder": "after"} | after]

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
