"""Learn each case's labels from a random view of the whole of it."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from medloom.core.console import warn
from medloom.core.errors import UserError
from medloom.core.settings import Tree, resolved
from medloom.core.tensors import to_device_of
from medloom.data.augmentation.patches import (
    PATCH_HOST_KEYS,
    PATCH_RAGGED_KEYS,
    augment_patches,
    draw_location,
    patch_sample,
)
from medloom.data.classes import UNCERTAIN
from medloom.data.preprocessing.fingerprint import fit_patch_size
from medloom.data.preprocessing.images import CachedImage
from medloom.data.preprocessing.resample import Resample
from medloom.data.preprocessing.resize import Resize, normalise_images
from medloom.data.training_data import TrainingData
from medloom.engine.batches import evenly_spaced
from medloom.engine.method import Batch
from medloom.inference.predictor import embed_cached
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.io.volume import Array
from medloom.methods.base import Training
from medloom.methods.classify.loss import label_loss, log_shares
from medloom.methods.classify.settings import ClassifyConfig
from medloom.methods.image_samples import (
    VIEW_HOST_KEYS,
    describe_views,
    image_sample,
    plan_views,
    random_views,
)
from medloom.networks.encoders.base import Encoder
from medloom.networks.encoders.families import encoder_of
from medloom.networks.encoders.hybrid import HybridEncoder
from medloom.networks.encoders.timm import TimmEncoder, freeze_first_stages
from medloom.networks.heads.linear import Classifier
from medloom.networks.pretrained import TimmModel
from medloom.tasks.classification.task import Classification
from medloom.tasks.embedding.probes import estimate_batch_norm

STANDARDISING_BATCHES = 16
LEAST_COVERED = 0.5


class ClassifyTraining(Training[ClassifyConfig, Any]):
    task, preprocessors, encoders = Classification, (Resize, Resample), (TimmEncoder, HybridEncoder)
    init_hint = "Give a 2D encoder, or a model of hyspark."
    on_host, ragged = VIEW_HOST_KEYS + PATCH_HOST_KEYS, PATCH_RAGGED_KEYS
    paper = (
        'The loss: Menon et al., "Long-tail learning via logit adjustment", ICLR 2021, '
        "arXiv:2007.07314. 2D backbones: Wightman, PyTorch Image Models (timm). "
        'The 3D encoder: Tang et al., "HySparK", MICCAI 2024, arXiv:2408.05815.'
    )

    def __init__(
        self, config: ClassifyConfig, data: TrainingData[Any], init: ModelFolder | None
    ) -> None:
        if config.multi_label is True:
            data = replace(data, classes=replace(data.classes, multi_label=True))
        super().__init__(config, data, init)

    @staticmethod
    def network_for(info: ModelInfo) -> Classifier:
        return Classifier(encoder_of(info), len(info.labels))

    def encoder_family(self) -> type[Encoder[Any]]:
        return self.encoders[self.preprocessors.index(self.data.preprocessor)]

    def describe(self) -> dict[str, str]:
        return describe_views(self.config.views) if self.data.dimensions == 2 else {}

    @staticmethod
    def plan(config: ClassifyConfig, data: TrainingData[Any]) -> Tree:
        multi_label = data.classes.multi_label
        if multi_label and config.multi_label is False:
            raise UserError(
                "multi_label is false, but in the data a case may have several labels or none. "
                "Leave it at auto, or give one `label` column."
            )
        own = plan_views(config, data.train) if data.dimensions == 2 else _plan_crop(config, data)
        return own | {"multi_label": multi_label}

    @cached_property
    def _offsets(self) -> Array:
        return self.config.balance * log_shares(
            self.data.train_truth, self.data.classes.multi_label
        )

    def initial_weights(self, init: ModelFolder) -> dict[str, Tensor]:
        # A head for other labels may have the right shape, but not the right meaning.
        same = init.info.labels == self.info.labels
        same &= init.info.settings.get("multi_label") == self.config.multi_label
        weights = super().initial_weights(init).items()
        return {key: weight for key, weight in weights if same or key.startswith("encoder.")}

    def build_network(self) -> nn.Module:
        network = super().build_network()
        if isinstance(self.init, TimmModel):
            freeze_first_stages(network.encoder, self.config.kept_stages)
        return network

    def begin(self, network: nn.Module) -> None:
        """A probe learns from standardised features, or a few large ones would drown the rest."""
        assert isinstance(network, Classifier)
        if self.config.freeze != "encoder":
            return
        model, cases = self.as_model(network), self.data.train
        if self.init is None:
            estimate_batch_norm(model, cases)
        chosen = evenly_spaced(len(cases), STANDARDISING_BATCHES * self.validation_batch)
        network.head.standardise(embed_cached(model, [cases[n] for n in chosen]))

    def sample(self, case: int, rng: np.random.Generator) -> Batch:
        config, scan = self.config, self.data.train[case]
        truth = {"truth": torch.from_numpy(self.data.train_truth[case])}
        if isinstance(scan, CachedImage):
            return truth | image_sample(scan, views=1, rng=rng)
        crop = resolved(config.crop)
        placement = draw_location(scan.shape, crop, scan.spacing_mm, None, config.augment, rng)
        return truth | patch_sample(scan.image(), placement, config.augment, rng)

    def augment(self, batch: Batch) -> Batch:
        if self.data.dimensions == 3:
            return augment_patches(batch, resolved(self.config.crop))
        [views] = random_views(batch, self.config)
        return {"truth": batch["truth"], "image": normalise_images(views, self.config.images)}

    def losses(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        logits = network(batch["image"])
        adjusted = logits + to_device_of(self._offsets, logits)
        return {"loss": label_loss(adjusted, batch["truth"], self.data.classes.multi_label)}

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return (
            {"loss": (batch["truth"] != UNCERTAIN).sum()} if self.data.classes.multi_label else {}
        )


def _plan_crop(config: ClassifyConfig, data: TrainingData[Any]) -> Tree:
    patch, shape, crop = config.encoder.patch, data.median_shape(), config.crop
    if crop == "auto":
        crop = fit_patch_size(shape, config.crop_voxels, (patch,) * 3)
    if any(side % patch for side in crop):
        raise UserError(f"each side of crop must be a multiple of the {patch}-voxel patch.")
    if (covered := math.prod(np.minimum(np.divide(crop, shape), 1))) < LEAST_COVERED:
        warn(
            f"a crop holds {covered:.0%} of the median scan, and may miss what its label is about. "
            "Set a coarser preparation.spacing_mm, or a larger crop."
        )
    return {"crop": crop}


TRAINING = ClassifyTraining
