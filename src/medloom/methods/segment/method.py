"""Learn masks from crops, half of them centred on a labelled structure."""

import math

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
from medloom.data.overlaps import classes_of_overlaps, with_nested
from medloom.data.preprocessing.volume_cache import CachedVolume
from medloom.engine.method import Batch, Scores, Validation
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.io.volume import Array, Volume
from medloom.methods.mask_pictures import case_section
from medloom.methods.segment.hybrid import HybridSegmenter
from medloom.methods.segment.loss import cross_entropy_and_dice
from medloom.methods.segment.plan import plan_network
from medloom.methods.segment.settings import SegmentConfig, SegmentModel
from medloom.methods.segment.unet import UNet
from medloom.methods.training import Training, TrainingData
from medloom.report.page import Section
from medloom.tasks.mask_metrics import dice, mean_of_defined
from medloom.tasks.masks import MaskPredictor
from medloom.tasks.segmenter import Segmenter


class SegmentTraining(Training[SegmentConfig, CachedVolume]):
    task = "masks"
    dimensions = (3, 2)
    on_host, ragged = PATCH_HOST_KEYS, PATCH_RAGGED_KEYS
    paper = (
        'The hybrid network: Tang et al., "HySparK", MICCAI 2024, arXiv:2408.05815. '
        'The U-Net and its planning: Isensee et al., "nnU-Net", Nature Methods 18, 2021.'
    )

    @staticmethod
    def network_for(info: ModelInfo) -> Segmenter:
        settings, classes = SegmentModel.model_validate(info.settings), len(info.labels) + 1
        if settings.network == "unet":
            return UNet(info.channels, classes, settings.unet, settings.supervised_scales)
        return HybridSegmenter(info.channels, classes, settings.encoder, settings.supervised_scales)

    @staticmethod
    def network_settings(init: ModelFolder) -> Tree:
        given = init.info.settings
        if given.get("network") == "unet":
            return {"network": "unet", "unet": given["unet"]}
        return {"network": "hybrid", "encoder": given["encoder"]}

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

    def score_case(self, network: nn.Module, case: int) -> Scores:
        scan, labels = self.data.val[case], self.data.labels
        truth, found = self._truth_and_found(network, scan)
        known = labelled_in(scan.checked.labels, labels)
        by_label = {}
        for (value, name), is_known in zip(labels.items(), known, strict=True):
            is_own = np.isin([0, *labels, IGNORED], with_nested(value, self.info.nesting))
            by_label[f"dice/{name}"] = dice(is_own[found], is_own[truth]) if is_known else math.nan
        return {"dice": mean_of_defined(by_label.values()), **by_label}

    def _truth_and_found(self, network: nn.Module, scan: CachedVolume) -> tuple[Array, Array]:
        """Classes on the prepared grid."""
        assert isinstance(network, Segmenter)
        volume = Volume(np.array(scan.image()), np.eye(4))
        predictor = MaskPredictor(network, resolved(self.config.crop), self.config.window)
        truth = self._classes(scan)[scan.mask()]
        return truth, np.where(truth == IGNORED, IGNORED, predictor.classes(volume, volume.grid))

    def sections(self, network: nn.Module, validation: Validation) -> list[Section]:
        names = list(self.data.labels.values())
        return [
            case_section(
                self.data, validation, lambda scan: (*self._truth_and_found(network, scan), names)
            )
        ]


TRAINING = SegmentTraining
