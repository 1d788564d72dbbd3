"""Training on augmented views of 2D images, and self-supervised pre-training on pairs of them."""

from abc import abstractmethod
from collections.abc import Sequence
from statistics import mode
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from medloom.core.autocast import full_precision
from medloom.core.console import note, warn_about_scores
from medloom.core.seeds import generator, torch_seed
from medloom.core.settings import Tree
from medloom.data.augmentation.views import DRAWS_PER_VIEW, draw_view_parameters, make_views
from medloom.data.preprocessing.resize import CachedImage, Resize, normalise_images
from medloom.data.settings import ViewSettings
from medloom.data.training_data import Sample, TrainingData
from medloom.engine.batches import evenly_spaced
from medloom.engine.method import Batch, Validation
from medloom.inference.predictor import embed_cached
from medloom.io.model_folder import COLOUR, GREY
from medloom.methods.base import Training
from medloom.methods.settings import ImageRunConfig
from medloom.networks.encoders.base import Encoder
from medloom.networks.encoders.families import IMAGE_ENCODERS, encoder_of
from medloom.report.figures import case_figure
from medloom.report.page import Section
from medloom.tasks.embedding.probes import (
    estimate_batch_norm,
    is_collapsed,
    knn_with_intervals,
    validate_knn,
)
from medloom.tasks.embedding.task import Embedding

REPORT_IMAGES = 6
ROTATION_DEGREES: dict[tuple[str, ...], float] = {GREY: 10, COLOUR: 180}
"""An X-ray has an upright orientation, while images of skin and tissue have none."""

Config = TypeVar("Config", bound=ImageRunConfig)


class ImageTraining(Training[Config, Sample]):
    """A method that learns from randomly augmented views of 2D images."""

    on_host: tuple[str, ...] = ("draws", "aspect")

    @staticmethod
    def plan(config: Config, data: TrainingData[Any]) -> Tree:
        if config.views.rotation_degrees != "auto":
            return {}
        most_common = mode(image.checked.stats.modalities for image in data.train)
        return {"views": {"rotation_degrees": ROTATION_DEGREES[most_common]}}

    def encoder_family(self) -> type[Encoder[Any]]:
        return IMAGE_ENCODERS[self.config.backbone.library]

    def describe(self) -> dict[str, str]:
        if (views := self.config.views) == ViewSettings():
            return {"augmentation": "none"}
        flipped = ", and flipped" if views.flip else ""
        return {"augmentation": f"rotated by up to {views.rotation_degrees:g}°{flipped}"}

    @staticmethod
    def image_sample(image: CachedImage, views: int, rng: np.random.Generator) -> Batch:
        """Returns only pixels and random numbers. `random_views` augments them on the device."""
        return {
            "pixels": torch.from_numpy(image.source_of_views()),
            "aspect": torch.from_numpy(np.array(image.aspect)),
            "draws": torch.from_numpy(rng.random((views, DRAWS_PER_VIEW))),
        }

    def random_views(self, batch: Batch) -> list[Tensor]:
        """Returns the augmented views, each (B, C, size, size) with values from 0 to 1."""
        images, settings, size = batch["pixels"], self.config.views, self.config.images.size
        if not images.is_floating_point():
            images = images.to(batch["draws"].dtype).div_(255)
        draws, aspects = batch["draws"].numpy(), batch["aspect"].numpy()
        parameters = (
            draw_view_parameters(draws[:, view], aspects, settings, view)
            for view in range(draws.shape[1])
        )
        with full_precision(images.device):
            return [make_views(images, view, size, settings.blur_kernel) for view in parameters]


class ImagePretraining(ImageTraining[Config, CachedImage]):
    """A batch holds the (B, C, H, W) views `first` and `second`. The model is the encoder alone."""

    task, preprocessors, encoders = Embedding, (Resize,), (*IMAGE_ENCODERS.values(),)
    closing_validations = 1  # for the encoder at initialisation

    @abstractmethod
    def with_heads(self, encoder: nn.Module, width: int) -> nn.Module:
        """Returns the network to train. Its `encoder` attribute gives (B, `width`) features."""

    def see_constant_features(self) -> None:
        """A hook that is called when different validation images all give the same features."""

    def build_network(self) -> nn.Module:
        encoder = encoder_of(self.info, self.first_network()[0])
        network = self.with_heads(encoder.module, encoder.pooled_width)
        encoder.set_up_for_training(network, self.config.recompute)
        return network

    def model_weights(self, network: nn.Module) -> dict[str, Tensor]:
        return network.get_submodule("encoder").state_dict(prefix="encoder.")

    def sample(self, case: int, rng: np.random.Generator) -> Batch:
        return self.image_sample(self.data.train[case], views=2, rng=rng)

    def augment(self, batch: Batch) -> Batch:
        first, second = (normalise_images(x, self.config.images) for x in self.random_views(batch))
        return {"first": first, "second": second}

    def validate(self, network: nn.Module, cases: Sequence[int]) -> Validation:
        model, images = self.as_model(network), [self.data.val[case] for case in cases]
        features = embed_cached(model, images)
        if len({image.checked.stats.digest for image in images}) > 1 and is_collapsed(features):
            self.see_constant_features()
        return validate_knn(model, self.data, cases, features)

    def score_table(self, network: nn.Module, validation: Validation) -> list[dict[str, str]]:
        """Also scores the encoder at initialisation, because a kNN score alone says little."""
        if not validation.scores:
            return []
        torch.manual_seed(torch_seed(self.config.seed, "weights"))
        initial = super().build_network().to(next(network.parameters())).eval()
        if self.init is None:
            estimate_batch_norm(self.as_model(initial), self.data.train)
        at_start = self.validate(initial, list(validation.by_case))
        before = knn_with_intervals(self.data, at_start)
        after = knn_with_intervals(self.data, validation)
        note(f"kNN AUROC: {before['kNN AUROC']} before pre-training, {after['kNN AUROC']} after.")
        if validation.scores.get("knn_auroc", 1) < at_start.scores.get("knn_auroc", 0):
            warn_about_scores(
                "the kNN AUROC ended below its start, so this run may have harmed the encoder. "
                "Check with `medloom compare`, or train with a lower optimizer.lr."
            )
        return [{"Encoder": "before pre-training"} | before, {"Encoder": "after"} | after]

    def sections(self, network: nn.Module, validation: Validation) -> list[Section]:
        chosen = evenly_spaced(self.train_size, REPORT_IMAGES)
        samples = [self.sample(case, generator(0, "report", case)) for case in chosen]
        batch = default_collate(samples)
        views = self.random_views(batch | {"draws": batch["draws"].float()})
        images = [self.data.train[case] for case in chosen]
        figures = [
            case_figure(image.checked.case.name, "", [image.preprocessed(), *pair.numpy()])
            for image, pair in zip(images, torch.stack(views, 1), strict=True)
        ]
        about = "An image and two augmented views. The encoder learns to ignore how they differ."
        return [Section("Views", about, figures=figures)]
