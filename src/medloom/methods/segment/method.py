"""Segmentation training on patches, with Dice plus cross-entropy and deep supervision."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from medloom.core.errors import counted
from medloom.core.settings import Tree, resolved
from medloom.data.augmentation import patches
from medloom.data.labels import IGNORED, class_numbers, labelled_in
from medloom.data.masks import classes_of_overlaps
from medloom.data.preprocessing.fingerprint import MEASURED_MASKS
from medloom.data.preprocessing.registry import preprocessor_of
from medloom.data.preprocessing.resample import Resample, Resample2d
from medloom.data.preprocessing.volumes import CachedVolume
from medloom.data.training_data import TrainingData
from medloom.data.turns import quarter_turns
from medloom.engine.batches import evenly_spaced
from medloom.engine.method import Batch, Update
from medloom.engine.settings import BatchSize
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.io.volume import Array, left_right_axis
from medloom.methods.adaptation import AdaptedTraining
from medloom.methods.planning.planner import Fingerprint, plan_scan_size, plan_training
from medloom.methods.planning.resources import Resources
from medloom.methods.segment.alignment import aligning_turns, layouts_of
from medloom.methods.segment.augmentation import describe_augmentation, plan_augmentation
from medloom.methods.segment.network import segmenter, segmenter_memory_gb
from medloom.methods.segment.settings import SegmentConfig, SegmentModel
from medloom.methods.segment.supervision import BatchDice, summed_losses
from medloom.networks.encoders.base import Encoder
from medloom.networks.encoders.families import ENCODERS, IMAGE_ENCODERS, encoder_of
from medloom.networks.encoders.hybrid import HybridEncoder
from medloom.networks.encoders.residual_unet import ResidualUNetEncoder
from medloom.networks.heads import Segmenter
from medloom.tasks.segmentation.task import Segmentation

UNLIKELY_LOGIT = 4
"""A label that has yet to be learnt starts at most this far below the background."""


class SegmentTraining(AdaptedTraining[SegmentConfig, CachedVolume]):
    task, preprocessors = Segmentation, (Resample, Resample2d)
    encoders = (ResidualUNetEncoder, HybridEncoder, *IMAGE_ENCODERS.values())
    few_cases, closing_batches = 50, 0
    init_hint = "Give a hyspark or segment model for volumes, or any 2D encoder for images."
    on_host, ragged = patches.PATCH_HOST_KEYS, patches.PATCH_RAGGED_KEYS
    paper = (
        'The hybrid network: Tang et al., "HySparK", MICCAI 2024, arXiv:2408.05815. '
        'The U-Net and its planning: Isensee et al., "nnU-Net", Nature Methods 18, 2021. '
        'The decoder of a 2D encoder: Lin et al., "Feature Pyramid Networks", CVPR 2017.'
    )

    def __init__(
        self, config: SegmentConfig, data: TrainingData[CachedVolume], init: ModelFolder | None
    ) -> None:
        super().__init__(config, data, init)
        has_labels = np.array([bool(scan.checked.stats.mask_values) for scan in data.train])
        if (fraction := has_labels.mean()) < (wanted := config.labelled_scans):
            weights = np.where(has_labels, wanted / fraction, (1 - wanted) / (1 - fraction))
            self.summed_weights = weights.cumsum()
        self._turns: Array | None = None
        if self.config.find_orientation and (axis := config.preparation.slice_axis) is not None:
            self._turns = aligning_turns(layouts_of(data.train, data.labels), resolved(axis))

    @staticmethod
    def network_for(info: ModelInfo) -> Segmenter:
        scales = SegmentModel.model_validate(info.settings).supervised_scales
        classes, dimensions = len(info.labels) + 1, preprocessor_of(info).spatial_dims
        return segmenter(encoder_of(info), info.channels, classes, scales, dimensions)

    def encoder_family(self) -> type[Encoder[Any]]:
        return ENCODERS[self.config.network]

    @staticmethod
    def network_settings(init: ModelFolder) -> Tree:
        return AdaptedTraining.network_settings(init) | {"network": init.info.encoder}

    @staticmethod
    def default_settings(init: ModelFolder) -> Tree:
        # Muon's large updates suit only randomly initialised weights.
        return {"optimizer": {"name": "adamw"}}

    @staticmethod
    def plan_preprocessing(config: SegmentConfig, dimensions: int) -> Tree:
        return plan_scan_size(config, Resources.of(config), dimensions)

    @staticmethod
    def plan(config: SegmentConfig, data: TrainingData[CachedVolume]) -> Tree:
        scans = Fingerprint.of(data)
        channels, classes = len(data.train[0].checked.stats.modalities), len(data.labels) + 1
        memory_gb = partial(segmenter_memory_gb, channels=channels, classes=classes)
        config, steps = plan_training(config, scans, Resources.of(config), memory_gb)
        epochs = steps * resolved(config.batch_size) / len(data.train)
        return plan_augmentation(config, data, epochs).tree()

    def describe(self) -> dict[str, str]:
        config, lines = self.config, {}
        if config.network == "unet":
            kernels = resolved(config.unet.kernels)
            flat = sum(1 in kernel for kernel in kernels) if self.data.dimensions == 3 else 0
            lines["U-Net"] = f"widths {', '.join(map(str, config.unet.used_widths))}" + (
                f"; 2D kernels at the first {counted(flat, 'level')}" if flat else ""
            )
        if config.find_orientation:
            turned = "" if self._turns is None else "; training scans are aligned by their masks"
            lines["orientation"] = f"found for each scan in prediction{turned}"
        return lines | {"augmentation": describe_augmentation(config)}

    def first_network(self) -> tuple[nn.Module, str | None]:
        network, loaded = super().first_network()
        if self.init is None and self.config.batch_dice:
            # Most voxels are background, which the first steps would otherwise spend on learning.
            scans = [self.data.train[n] for n in evenly_spaced(self.train_size, MEASURED_MASKS)]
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
        config, scan = self.config, self.data.train[case]
        centre = scan.draw_centre(labelled=rng.random() < config.foreground, rng=rng)
        patch_size, orientation = resolved(config.crop), scan.checked.case.orientation
        turn = None if self._turns is None else self._turns[case]
        if config.any_orientation and config.preparation.slice_axis is not None:
            turn = rng.choice(quarter_turns(config.preparation.slice_axis))
        location = patches.draw_location(
            scan.shape, patch_size, scan.spacing_mm, centre, config.augment, rng, orientation, turn
        )
        classes = self._classes(scan)
        known = np.array([True, *labelled_in(scan.checked.labels, self.data.labels)])
        if left_right_axis(orientation) in location.flips:
            classes, known = self._mirrored[classes], known[self._mirrored[:-1]]
        values = patches.read_box(scan.mask()[None], location, IGNORED, np.intp)
        sample = patches.patch_sample(scan.image(), location, config.augment, rng)
        sample["classes"] = torch.from_numpy(classes.astype(np.float32)[values.numpy()])
        return sample | ({"known": torch.from_numpy(known)} if self.data.partly_labelled else {})

    def augment_samples(self, batch: Batch) -> Batch:
        return patches.augment_patches(batch, resolved(self.config.crop))

    def _classes(self, scan: CachedVolume) -> Array:
        """Returns a lookup table from the values of the scan's mask to class indices."""
        table = class_numbers(scan.checked.labels, self.data.labels)
        overlaps = scan.checked.stats.overlaps
        return classes_of_overlaps(table, overlaps, self.data.labels, self.info.nesting)

    @cached_property
    def _mirrored(self) -> Array:
        """The class that each class becomes in a left-right flip, and last, `IGNORED`."""
        names = ["", *self.data.labels.values()]
        table = np.array([*range(len(names)), IGNORED])
        for pair in resolved(self.config.swapped_labels):
            first, second = map(names.index, pair)
            table[[first, second]] = second, first
        return table

    def losses(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return summed_losses(network, batch)


TRAINING = SegmentTraining
