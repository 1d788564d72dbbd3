"""Classification by cross-entropy with logit adjustment (Menon et al., 2021, arXiv:2007.07314).

In training, each class's log prior is added to its logit, so that the network's logits come out as
if the classes were balanced. Unlike sample weights, that adds no noise to the gradient.
"""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.core.console import warn
from medloom.core.errors import UserError
from medloom.core.settings import Tree, resolved
from medloom.core.tensors import to_device_of
from medloom.data.augmentation import patches
from medloom.data.labels import UNCERTAIN
from medloom.data.preprocessing.fingerprint import fit_patch_size
from medloom.data.preprocessing.resample import Resample
from medloom.data.preprocessing.resize import CachedImage, Resize, normalise_images
from medloom.data.training_data import TrainingData
from medloom.engine.batches import evenly_spaced
from medloom.engine.method import Batch
from medloom.inference.predictor import embed_cached
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.io.volume import Array
from medloom.methods.classify.settings import ClassifyConfig
from medloom.methods.image_training import ImageTraining
from medloom.networks.encoders.base import Encoder
from medloom.networks.encoders.families import IMAGE_ENCODERS, encoder_of
from medloom.networks.encoders.hybrid import HybridEncoder
from medloom.networks.heads import Classifier
from medloom.tasks.classification.task import Classification
from medloom.tasks.embedding.probes import estimate_batch_norm

STANDARDISING_BATCHES = 16
MIN_COVERAGE = 0.5


class ClassifyTraining(ImageTraining[ClassifyConfig, Any]):
    task, preprocessors, encoders = (
        Classification,
        (Resize, Resample),
        (*IMAGE_ENCODERS.values(), HybridEncoder),
    )
    init_hint = "Give a 2D encoder, or a model of hyspark."
    on_host, ragged = ImageTraining.on_host + patches.PATCH_HOST_KEYS, patches.PATCH_RAGGED_KEYS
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
        return super().encoder_family() if self.data.dimensions == 2 else HybridEncoder

    def describe(self) -> dict[str, str]:
        return super().describe() if self.data.dimensions == 2 else {}

    @staticmethod
    def plan(config: ClassifyConfig, data: TrainingData[Any]) -> Tree:
        multi_label = data.classes.multi_label
        if multi_label and config.multi_label is False:
            raise UserError(
                "multi_label is false, but in the data a case may have several labels or none. "
                "Leave it at auto, or give one `label` column."
            )
        plan = ImageTraining.plan if data.dimensions == 2 else _plan_patch_size
        return plan(config, data) | {"multi_label": multi_label}

    @cached_property
    def _logit_offsets(self) -> Array:
        priors = log_priors(self.data.train_truth, self.data.classes.multi_label)
        return self.config.balance * priors

    def initial_weights(self, init: ModelFolder) -> dict[str, Tensor]:
        # A head for other labels may have the right shape, but not the right meaning.
        same = init.info.labels == self.info.labels
        same &= init.info.settings.get("multi_label") == self.config.multi_label
        weights = super().initial_weights(init).items()
        return {key: weight for key, weight in weights if same or key.startswith("encoder.")}

    def build_network(self) -> nn.Module:
        network = super().build_network()
        if self.init and not self.init.info.method:
            for stage in encoder_of(self.info, network).stages()[:-1][: self.config.kept_stages]:
                for weight in stage:
                    weight.requires_grad_(False)
        return network

    def begin(self, network: nn.Module) -> None:
        """Standardises a linear probe's features, or a few large ones would dominate the rest."""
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
            return truth | self.image_sample(scan, views=1, rng=rng)
        patch_size = resolved(config.crop)
        location = patches.draw_location(
            scan.shape, patch_size, scan.spacing_mm, None, config.augment, rng
        )
        return truth | patches.patch_sample(scan.image(), location, config.augment, rng)

    def augment(self, batch: Batch) -> Batch:
        if self.data.dimensions == 3:
            return patches.augment_patches(batch, resolved(self.config.crop))
        [views] = self.random_views(batch)
        return {"truth": batch["truth"], "image": normalise_images(views, self.config.images)}

    def losses(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        logits = network(batch["image"])
        adjusted = logits + to_device_of(self._logit_offsets, logits)
        return {"loss": label_loss(adjusted, batch["truth"], self.data.classes.multi_label)}

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        multi_label = self.data.classes.multi_label
        return {"loss": (batch["truth"] != UNCERTAIN).sum()} if multi_label else {}


def log_priors(truth: Array, multi_label: bool) -> Array:
    """Returns each class's log prior from (cases, classes) labels: its log odds if multi-label."""
    present, absent = ((truth == value).sum(0).clip(min=1) for value in (1, 0))
    return np.log(present / (absent if multi_label else present.sum()))


def label_loss(logits: Tensor, truth: Tensor, multi_label: bool) -> Tensor:
    """Sums the cross-entropy over cases or, if multi-label, over all but the uncertain labels."""
    if not multi_label:
        return F.cross_entropy(logits, truth.argmax(1), reduction="sum")
    present, known = (truth == 1).to(logits.dtype), (truth != UNCERTAIN).to(logits.dtype)
    return F.binary_cross_entropy_with_logits(logits, present, weight=known, reduction="sum")


def _plan_patch_size(config: ClassifyConfig, data: TrainingData[Any]) -> Tree:
    token_size, shape, patch_size = config.encoder.token_size, data.median_shape(), config.crop
    if patch_size == "auto":
        patch_size = fit_patch_size(shape, config.crop_voxels, (token_size,) * 3)
    if any(side % token_size for side in patch_size):
        raise UserError(f"each side of crop must be a multiple of the token size, {token_size}.")
    if (coverage := math.prod(np.minimum(np.divide(patch_size, shape), 1))) < MIN_COVERAGE:
        warn(
            f"a patch covers {coverage:.0%} of the median scan, and may miss the labelled finding. "
            "Set a coarser preparation.spacing_mm, or a larger crop."
        )
    return {"crop": patch_size}


TRAINING = ClassifyTraining
