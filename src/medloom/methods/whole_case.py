"""Training a linear head on whole images or volumes, which classification and regression share."""

import math
from abc import abstractmethod
from functools import partial
from itertools import chain
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from medloom.core import ranks
from medloom.core.console import warn
from medloom.core.seeds import generator
from medloom.core.settings import Tree, resolved
from medloom.data.augmentation import patches
from medloom.data.preprocessing.resample import Resample
from medloom.data.preprocessing.resize import CachedImage, Resize, normalise_images, to_unit_range
from medloom.data.training_data import TrainingData
from medloom.engine.batches import evenly_spaced
from medloom.engine.hardware import Hardware
from medloom.engine.method import Batch
from medloom.io.model_folder import ModelFolder
from medloom.methods.adaptation import AdaptedTraining
from medloom.methods.feature_cache import cached_features
from medloom.methods.image_training import ImageTraining
from medloom.methods.planning.patch_size import check_patch_size, fit_patch_size
from medloom.methods.planning.unet import plan_unet
from medloom.methods.settings import WholeCaseConfig
from medloom.networks.encoders.base import Encoder
from medloom.networks.encoders.families import ENCODERS, IMAGE_ENCODERS, encoder_of
from medloom.networks.encoders.hybrid import HybridEncoder
from medloom.networks.encoders.plain_unet import SatEncoder
from medloom.networks.encoders.residual_unet import ResidualUNetEncoder
from medloom.networks.heads import Classifier
from medloom.tasks.embedding.probes import estimate_batch_norm

Config = TypeVar("Config", bound=WholeCaseConfig)

STANDARDISING_BATCHES = 8
MIN_COVERAGE = 0.5


class WholeCaseTraining(AdaptedTraining[Config, Any], ImageTraining[Config, Any]):
    preprocessors = (Resize, Resample)
    encoders = (*IMAGE_ENCODERS.values(), HybridEncoder, ResidualUNetEncoder, SatEncoder)
    init_hint = "Give an encoder of timm or transformers, or a 3D model of hyspark, segment or SAT."
    on_host, ragged = ImageTraining.on_host + patches.PATCH_HOST_KEYS, patches.PATCH_RAGGED_KEYS
    few_cases = 500
    prior_precision: ClassVar[float]
    """The precision of a Gaussian prior on the head's outputs, which scales its L2 penalty."""

    @abstractmethod
    def truth(self, case: int) -> Tensor: ...

    @abstractmethod
    def output_loss(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """Returns the loss of the head's (B, outputs) values, summed over the batch."""

    def encoder_family(self) -> type[Encoder[Any]]:
        is_2d = self.data.dimensions == 2
        return super().encoder_family() if is_2d else ENCODERS[self.config.network]

    def unused_settings(self) -> set[str]:
        return super().unused_settings() | ({"network"} if self.data.dimensions == 2 else set())

    @staticmethod
    def network_settings(init: ModelFolder) -> Tree:
        settings = AdaptedTraining.network_settings(init)
        if init.info.encoder in IMAGE_ENCODERS:
            del settings["network"]  # which only chooses among the 3D encoders
        return settings

    def describe(self) -> dict[str, str]:
        return super().describe() if self.data.dimensions == 2 else {}

    @staticmethod
    def plan(config: Config, data: TrainingData[Any]) -> Tree:
        return (ImageTraining.plan if data.dimensions == 2 else _plan_patch_size)(config, data)

    def build_network(self) -> nn.Module:
        network = super().build_network()
        if self.init and not self.init.info.method and self.config.adapt == "fine-tune":
            stages = encoder_of(self.info, network).stages()
            for weight in chain(*stages[:-1][: self.config.kept_stages]):
                weight.requires_grad_(False)
        return network

    @property
    def _is_standardised(self) -> bool:
        return self.config.freeze == "encoder" or self.config.readout_blocks > 0

    def begin(self, network: nn.Module) -> None:
        """Standardises a new head's features, or a few large ones would dominate the rest."""
        assert isinstance(network, Classifier)
        if not self._is_standardised or network.head.weight.any():
            return
        if self.init is None:
            estimate_batch_norm(self.as_model(network), self.data.train)
        weight, size = network.head.weight, self.validation_batch
        hardware = Hardware(weight.device, resolved(self.config.precision))
        chosen = evenly_spaced(self.train_size, max(16, STANDARDISING_BATCHES * size))

        def features(cases: list[int]) -> Tensor:
            samples = [self.sample(case, generator(0, "standardise", case)) for case in cases]
            return self._features(network, self.batch_of(samples, hardware)).to("cpu", weight.dtype)

        batches = [chosen[start : start + size] for start in range(0, len(chosen), size)]
        rows = ranks.distribute(partial(map, features), batches)
        network.head.standardise(torch.cat(rows).numpy())

    def draw_sample(self, case: int, rng: np.random.Generator) -> Batch:
        config, scan, truth = self.config, self.data.train[case], {"truth": self.truth(case)}
        if isinstance(scan, CachedImage):
            return truth | self.image_sample(scan, views=1, rng=rng)
        patch_size = resolved(config.crop)
        location = patches.draw_location(
            scan.shape, patch_size, scan.spacing_mm, None, config.augment, rng
        )
        return truth | patches.patch_sample(scan.image(), location, config.augment, rng)

    def plain_sample(self, case: int) -> Batch | None:
        if not isinstance(scan := self.data.train[case], CachedImage):
            return None
        pixels = torch.from_numpy(to_unit_range(scan.preprocessed()))[None]
        return {"truth": self.truth(case), "image": normalise_images(pixels, self.config.images)[0]}

    def augment_samples(self, batch: Batch) -> Batch:
        if self.data.dimensions == 3:
            return patches.augment_patches(batch, resolved(self.config.crop))
        [views] = self.random_views(batch)
        return {"truth": batch["truth"], "image": normalise_images(views, self.config.images)}

    def _features(self, network: Classifier, batch: Batch) -> Tensor:
        return network.features(batch.get("image"), cached_features(batch))

    def losses(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        assert isinstance(network, Classifier)
        outputs = network.head(self._features(network, batch))
        terms = {"loss": self.output_loss(outputs, batch["truth"])}
        if self._is_standardised and (strength := self.config.head_penalty):
            # The prior counts once for the whole training set, so few labels get a stronger one.
            weight = network.head.weight
            precision = strength * self.prior_precision * weight.shape[1] / self.train_size
            terms["penalty"] = len(outputs) * precision / 2 * weight.square().sum()
        return terms


def _plan_patch_size(config: WholeCaseConfig, data: TrainingData[Any]) -> Tree:
    shape, patch_size, plan = data.median_shape(), config.crop, Tree()
    if config.network == "unet":
        plan["unet"] = plan_unet(config.unet, config, shape, data.median_spacing_mm())
    multiple = config.changed(plan).patch_size_multiple
    if patch_size == "auto":
        patch_size = fit_patch_size(shape, config.crop_voxels, multiple)
    check_patch_size("crop", patch_size, multiple, minimum=multiple)
    if (coverage := math.prod(np.minimum(np.divide(patch_size, shape), 1))) < MIN_COVERAGE:
        warn(
            f"a patch covers {coverage:.0%} of the median scan, and may miss the labelled finding. "
            "Set a coarser preparation.spacing_mm, or a larger crop."
        )
    return plan | {"crop": patch_size}
