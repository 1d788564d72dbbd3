"""Supervised training on patches, with Dice plus cross-entropy and deep supervision."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from medloom.core.errors import counted
from medloom.core.settings import Tree, resolved
from medloom.data.augmentation import patches
from medloom.data.labels import class_numbers
from medloom.data.preprocessing.fingerprint import MEASURED_MASKS
from medloom.data.preprocessing.registry import preprocessor_of
from medloom.data.preprocessing.resample import Resample, Resample2d
from medloom.data.preprocessing.volumes import CachedVolume
from medloom.data.training_data import TrainingData
from medloom.engine.batches import evenly_spaced
from medloom.engine.method import Batch, Update
from medloom.engine.settings import BatchSize
from medloom.io.files import pretty_path
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.methods.adaptation import AdaptedTraining
from medloom.methods.planning.planner import Fingerprint, plan_scan_size, plan_training
from medloom.methods.planning.resources import Resources
from medloom.methods.segment.augmentation import describe_augmentation, plan_augmentation
from medloom.methods.segment.network import segmenter, segmenter_memory_gb
from medloom.methods.segment.sampling import PatchSampler, scan_weights
from medloom.methods.segment.settings import SegmentConfig, SegmentModel
from medloom.methods.segment.supervision import BatchDice, summed_losses
from medloom.methods.segment.unlabelled import plan_unlabelled
from medloom.methods.segment.window import plan_window
from medloom.networks.encoders.base import Encoder
from medloom.networks.encoders.families import ENCODERS, IMAGE_ENCODERS, encoder_of
from medloom.networks.encoders.hybrid import HybridEncoder
from medloom.networks.encoders.plain_unet import SatEncoder
from medloom.networks.encoders.residual_unet import ResidualUNetEncoder
from medloom.networks.heads import Segmenter
from medloom.tasks.segmentation.task import Segmentation

UNLIKELY_LOGIT = 4
"""A label that has yet to be learnt starts at most this far below the background."""


class SupervisedTraining(AdaptedTraining[SegmentConfig, CachedVolume]):
    task, preprocessors = Segmentation, (Resample, Resample2d)
    encoders = (ResidualUNetEncoder, HybridEncoder, SatEncoder, *IMAGE_ENCODERS.values())
    few_cases, closing_batches = 50, 0
    init_hint = "Give a hyspark, segment or SAT model for volumes, or any 2D encoder for images."
    on_host, ragged = patches.PATCH_HOST_KEYS, patches.PATCH_RAGGED_KEYS
    paper = (
        'The hybrid network: Tang et al., "HySparK", MICCAI 2024, arXiv:2408.05815. '
        'The U-Net and its planning: Isensee et al., "nnU-Net", Nature Methods 18, 2021. '
        'The decoder of a 2D encoder: Lin et al., "Feature Pyramid Networks", CVPR 2017. '
        'Unlabelled scans: Yang et al., "ST++", CVPR 2022, arXiv:2106.05095.'
    )

    def __init__(
        self, config: SegmentConfig, data: TrainingData[CachedVolume], init: ModelFolder | None
    ) -> None:
        super().__init__(config, data, init)
        self.sampler = PatchSampler(self.config, data, self.info.nesting)
        if (weights := scan_weights(data.train, config.labelled_scans)) is not None:
            self.summed_weights = weights.cumsum()

    @staticmethod
    def network_for(info: ModelInfo) -> Segmenter:
        scales = SegmentModel.model_validate(info.settings).supervised_scales
        classes, dimensions = len(info.labels) + 1, preprocessor_of(info).spatial_dims
        return segmenter(encoder_of(info), info.channels, classes, scales, dimensions)

    def encoder_family(self) -> type[Encoder[Any]]:
        return ENCODERS[self.config.network]

    @staticmethod
    def default_settings(init: ModelFolder) -> Tree:
        # Muon's updates are large, which suits only a network that has most of the task to learn.
        keeps_muon = init.info.encoder == ResidualUNetEncoder.name and not init.info.labels
        return {} if keeps_muon else {"optimizer": {"name": "adamw"}}

    @staticmethod
    def plan_preprocessing(config: SegmentConfig, dimensions: int) -> Tree:
        return plan_scan_size(config, Resources.of(config), dimensions)

    @staticmethod
    def plan(config: SegmentConfig, data: TrainingData[CachedVolume]) -> Tree:
        scans = Fingerprint.of(data)
        channels, classes = len(data.train[0].checked.stats.modalities), len(data.labels) + 1
        memory_gb = partial(segmenter_memory_gb, channels=channels, classes=classes)
        config, steps = plan_training(config, scans, Resources.of(config), memory_gb)
        config = plan_window(config, data)
        epochs = steps * resolved(config.batch_size) / len(data.train)
        return plan_augmentation(plan_unlabelled(config, data, epochs), data, epochs).tree()

    def describe(self) -> dict[str, str]:
        config, lines = self.config, {}
        if config.network == "unet":
            kernels = resolved(config.unet.kernels)
            flat = sum(1 in kernel for kernel in kernels) if self.data.dimensions == 3 else 0
            lines["U-Net"] = f"widths {', '.join(map(str, config.unet.used_widths))}" + (
                f"; 2D kernels at the first {counted(flat, 'level')}" if flat else ""
            )
        if config.find_orientation:
            turned = (
                "" if self.sampler.turns is None else "; training scans are aligned by their masks"
            )
            lines["orientation"] = f"found for each scan in prediction{turned}"
        return lines | {"augmentation": describe_augmentation(config)}

    def first_network(self) -> tuple[nn.Module, str | None]:
        network, loaded = super().first_network()
        if self.config.batch_dice and not (self.init and self.init.info.labels):
            # Most voxels are background, which the first steps would otherwise spend on learning.
            scans = [
                self.data.train[n] for n in evenly_spaced(len(self.data.train), MEASURED_MASKS)
            ]
            labelled = np.mean([sum(s.sizes().values()) / np.prod(s.shape) for s in scans])
            prior = np.log(max(labelled / len(self.data.labels), np.exp(-UNLIKELY_LOGIT)))
            for head in network.get_submodule("heads").children():
                head.get_parameter("bias").data[1:] += prior
        return network, loaded

    def initial_weights(self, init: ModelFolder) -> dict[str, Tensor]:
        """A head keeps the rows of the labels that `init` knows, wherever they now stand."""
        weights = super().initial_weights(init)
        heads = {key: weights.pop(key) for key in [*weights] if key.startswith("heads.")}
        # The old row of each new class. It is 0, that of the background, for an added label.
        rows = class_numbers(dict(enumerate(self.info.labels.values(), 1)), init.info.labels)[:-1]
        is_added = torch.from_numpy(rows == 0).index_fill(0, torch.tensor(0), False)
        if is_added[1:].all():
            return weights
        for key, weight in heads.items():
            weights[key] = weight[rows.tolist()]
            if key.endswith("bias"):  # an added label starts as an unlikely kind of background
                weights[key][is_added] -= UNLIKELY_LOGIT
        return weights

    def updates(self, stage: int, size: BatchSize) -> Sequence[Update]:
        return [Update(BatchDice(self) if self.config.batch_dice else self, size)]

    def draw_sample(self, case: int, rng: np.random.Generator) -> Batch:
        return self.sampler.draw(case, rng)

    def case_name(self, case: int) -> str:
        return pretty_path(self.sampler.scans[case].checked.case.images[0])

    def augment_samples(self, batch: Batch) -> Batch:
        return patches.augment_patches(batch, resolved(self.config.crop))

    def losses(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return summed_losses(network, batch)
