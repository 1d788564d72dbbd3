"""Learn masks from crops, half of them centred on a labelled structure."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from medloom.core.settings import Tree, resolved
from medloom.data.augmentation.patches import (
    PATCH_HOST_KEYS,
    PATCH_RAGGED_KEYS,
    augment_patches,
    draw_location,
    patch_sample,
    read_box,
)
from medloom.data.labels import IGNORED, class_numbers, labelled_in
from medloom.data.overlaps import classes_of_overlaps
from medloom.data.preprocessing.registry import preprocessor_of
from medloom.data.preprocessing.resample import Resample
from medloom.data.preprocessing.resample_2d import Resample2d
from medloom.data.preprocessing.volume_cache import CachedVolume
from medloom.data.training_data import TrainingData
from medloom.engine.method import Batch
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.io.volume import Array
from medloom.methods.base import Training
from medloom.methods.segment.loss import cross_entropy_and_dice
from medloom.methods.segment.plan import plan_network
from medloom.methods.segment.settings import SegmentConfig, SegmentModel
from medloom.networks.encoders.base import Encoder
from medloom.networks.encoders.families import ENCODERS, encoder_of
from medloom.networks.encoders.hybrid import HybridEncoder
from medloom.networks.encoders.residual_unet import ResidualUNetEncoder
from medloom.networks.heads.segmenter import EncoderDecoder, Segmenter
from medloom.tasks.segmentation.task import Segmentation


class SegmentTraining(Training[SegmentConfig, CachedVolume]):
    task, preprocessors = Segmentation, (Resample, Resample2d)
    encoders = (ResidualUNetEncoder, HybridEncoder)
    init_hint = "Give a model of hyspark or segment; in 2D, only one of segment."
    on_host, ragged = PATCH_HOST_KEYS, PATCH_RAGGED_KEYS
    paper = (
        'The hybrid network: Tang et al., "HySparK", MICCAI 2024, arXiv:2408.05815. '
        'The U-Net and its planning: Isensee et al., "nnU-Net", Nature Methods 18, 2021.'
    )

    @staticmethod
    def network_for(info: ModelInfo) -> Segmenter:
        scales = SegmentModel.model_validate(info.settings).supervised_scales
        spatial_dims = preprocessor_of(info).spatial_dims
        return EncoderDecoder(encoder_of(info), len(info.labels) + 1, scales, spatial_dims)

    def encoder_family(self) -> type[Encoder[Any]]:
        return ENCODERS[self.config.network]

    @staticmethod
    def network_settings(init: ModelFolder) -> Tree:
        return Training.network_settings(init) | {"network": init.info.encoder}

    @staticmethod
    def default_settings(init: ModelFolder) -> Tree:
        # Muon's long steps are for random weights.
        return {"optimizer": {"name": "adamw"}}

    @staticmethod
    def plan(config: SegmentConfig, data: TrainingData[CachedVolume]) -> Tree:
        return plan_network(config, data.median_shape(), data.median_spacing_mm())

    def initial_weights(self, init: ModelFolder) -> dict[str, Tensor]:
        # A head for other labels may have the right shape, but not the right meaning.
        same = list(init.info.labels.values()) == list(self.info.labels.values())
        weights = super().initial_weights(init).items()
        return {key: weight for key, weight in weights if same or not key.startswith("heads.")}

    def sample(self, case: int, rng: np.random.Generator) -> Batch:
        config, scan = self.config, self.data.train[case]
        centre = scan.draw_centre(labelled=rng.random() < config.foreground, rng=rng)
        crop, turned = resolved(config.crop), scan.checked.case.orientation
        placement = draw_location(
            scan.shape, crop, scan.spacing_mm, centre, config.augment, rng, turned
        )
        values = read_box(scan.mask()[None], placement, IGNORED, np.intp)
        return patch_sample(scan.image(), placement, config.augment, rng) | {
            "classes": torch.from_numpy(self._classes(scan).astype(np.float32)[values.numpy()]),
            "known": torch.tensor([True, *labelled_in(scan.checked.labels, self.data.labels)]),
        }

    def augment(self, batch: Batch) -> Batch:
        return augment_patches(batch, resolved(self.config.crop))

    def _classes(self, scan: CachedVolume) -> Array:
        """The class of each value of the scan's mask."""
        table = class_numbers(scan.checked.labels, self.data.labels)
        overlaps = scan.checked.stats.overlaps
        return classes_of_overlaps(table, overlaps, self.data.labels, self.info.nesting)

    def losses(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        assert isinstance(network, Segmenter)
        known = batch["known"] if self.data.partly_labelled else None
        by_scale = []
        for logits in network.logits_by_scale(batch["image"]):
            x, y, z = (
                full // side
                for full, side in zip(batch["mask"].shape[1:], logits.shape[2:], strict=True)
            )
            masks = batch["mask"][:, ::x, ::y, ::z]
            by_scale.append(torch.stack(cross_entropy_and_dice(logits, masks, known)).sum(1))
        weights = [0.5**scale for scale in range(len(by_scale))]
        terms = torch.stack(
            [weight * loss for weight, loss in zip(weights, by_scale, strict=True)]
        ).sum(0) / sum(weights)
        return {"cross_entropy": terms[0], "dice": terms[1]}


TRAINING = SegmentTraining
