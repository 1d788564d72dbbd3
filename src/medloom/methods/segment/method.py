"""Segmentation training on patches, with Dice plus cross-entropy and deep supervision.

The patch size and the U-Net are planned from the data, by nnU-Net's rules (Isensee et al., 2021).
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from medloom.core.errors import UserError
from medloom.core.settings import Spacing, Tree, resolved
from medloom.data.augmentation import patches
from medloom.data.labels import IGNORED, class_numbers, labelled_in
from medloom.data.masks import classes_of_overlaps
from medloom.data.preprocessing.fingerprint import fit_patch_size
from medloom.data.preprocessing.registry import preprocessor_of
from medloom.data.preprocessing.resample import Resample, Resample2d
from medloom.data.preprocessing.volumes import CachedVolume
from medloom.data.training_data import TrainingData
from medloom.engine.method import Batch
from medloom.io.model_folder import COLOUR, ModelFolder, ModelInfo
from medloom.io.volume import Array, is_single_slice
from medloom.methods.adaptation import AdaptedTraining
from medloom.methods.feature_cache import started_state
from medloom.methods.segment.settings import SegmentConfig, SegmentModel
from medloom.methods.unet_planning import plan_unet
from medloom.networks.encoders.base import Encoder
from medloom.networks.encoders.families import ENCODERS, IMAGE_ENCODERS, encoder_of
from medloom.networks.encoders.hybrid import HybridEncoder
from medloom.networks.encoders.image import ImageEncoder
from medloom.networks.encoders.residual_unet import ResidualUNetEncoder
from medloom.networks.heads import EncoderDecoder, Segmenter
from medloom.networks.ops.norms import at_least_float32
from medloom.networks.pyramid import PyramidSegmenter
from medloom.tasks.segmentation.task import Segmentation
from medloom.tasks.tta import other_side

MAX_SIDED_DEGREES = 30


class SegmentTraining(AdaptedTraining[SegmentConfig, CachedVolume]):
    task, preprocessors = Segmentation, (Resample, Resample2d)
    encoders = (ResidualUNetEncoder, HybridEncoder, *IMAGE_ENCODERS.values())
    few_cases = 50
    init_hint = "Give a hyspark or segment model for volumes, or any 2D encoder for images."
    on_host, ragged = patches.PATCH_HOST_KEYS, patches.PATCH_RAGGED_KEYS
    paper = (
        'The hybrid network: Tang et al., "HySparK", MICCAI 2024, arXiv:2408.05815. '
        'The U-Net and its planning: Isensee et al., "nnU-Net", Nature Methods 18, 2021. '
        'The decoder of a 2D encoder: Lin et al., "Feature Pyramid Networks", CVPR 2017.'
    )

    @staticmethod
    def network_for(info: ModelInfo) -> Segmenter:
        scales = SegmentModel.model_validate(info.settings).supervised_scales
        encoder, classes = encoder_of(info), len(info.labels) + 1
        if isinstance(encoder, ImageEncoder):
            return PyramidSegmenter(encoder, info.channels, classes, scales)
        return EncoderDecoder(encoder, classes, scales, preprocessor_of(info).spatial_dims)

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
    def plan(config: SegmentConfig, data: TrainingData[CachedVolume]) -> Tree:
        network = plan_network(config, data.median_shape(), data.median_spacing_mm())
        return network | plan_augmentation(config, data)

    def initial_weights(self, init: ModelFolder) -> dict[str, Tensor]:
        # A head for other labels may have the right shape, but not the right meaning.
        same = list(init.info.labels.values()) == list(self.info.labels.values())
        weights = super().initial_weights(init).items()
        return {key: weight for key, weight in weights if same or not key.startswith("heads.")}

    def draw_sample(self, case: int, rng: np.random.Generator) -> Batch:
        config, scan = self.config, self.data.train[case]
        centre = scan.draw_centre(labelled=rng.random() < config.foreground, rng=rng)
        patch_size, orientation = resolved(config.crop), scan.checked.case.orientation
        location = patches.draw_location(
            scan.shape, patch_size, scan.spacing_mm, centre, config.augment, rng, orientation
        )
        values = patches.read_box(scan.mask()[None], location, IGNORED, np.intp)
        return patches.patch_sample(scan.image(), location, config.augment, rng) | {
            "classes": torch.from_numpy(self._classes(scan).astype(np.float32)[values.numpy()]),
            "known": torch.tensor([True, *labelled_in(scan.checked.labels, self.data.labels)]),
        }

    def augment_samples(self, batch: Batch) -> Batch:
        return patches.augment_patches(batch, resolved(self.config.crop))

    def _classes(self, scan: CachedVolume) -> Array:
        """Returns a lookup table from the values of the scan's mask to class indices."""
        table = class_numbers(scan.checked.labels, self.data.labels)
        overlaps = scan.checked.stats.overlaps
        return classes_of_overlaps(table, overlaps, self.data.labels, self.info.nesting)

    def losses(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        assert isinstance(network, Segmenter)
        known = batch["known"] if self.data.partly_labelled else None
        by_scale = []
        for logits in network.logits_by_scale(batch["image"], started_state(batch)):
            x, y, z = np.floor_divide(batch["mask"].shape[1:], logits.shape[2:]).tolist()
            masks = batch["mask"][:, ::x, ::y, ::z]
            by_scale.append(torch.stack(cross_entropy_and_dice(logits, masks, known)).sum(1))
        weights = [0.5**scale for scale in range(len(by_scale))]
        weighted = [weight * loss for weight, loss in zip(weights, by_scale, strict=True)]
        terms = torch.stack(weighted).sum(0) / sum(weights)
        return {"cross_entropy": terms[0], "dice": terms[1]}


def cross_entropy_and_dice(
    logits: Tensor, masks: Tensor, known: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the (B,) losses of MONAI's UNETR scripts, with which HySparK is fine-tuned.

    `logits` is (B, L, X, Y, Z) for L classes, the background first. `masks` is (B, X, Y, Z), and
    negative where a voxel is ignored. `known`, (B, L), is false for a class that a sample's data
    set does not annotate: there it is treated as neither present nor absent.
    """
    # Put classes before voxels in memory, because a softmax over a few adjacent values is slow.
    logits = at_least_float32(logits).flatten(2).contiguous()  # (B, L, voxels)
    masks = masks.flatten(1)[:, None]
    valid = masks >= 0
    log_p = logits.log_softmax(1)
    if known is not None:
        log_p = _fold_into_background(log_p, known)
    cross_entropy = -(log_p.gather(1, masks.clamp(min=0)) * valid).sum((1, 2))

    p = log_p.exp() * valid
    truth = masks == torch.arange(logits.shape[1], device=masks.device)[:, None]
    dice = 1 - 2 * (p * truth).sum(-1) / ((p * p).sum(-1) + truth.sum(-1) + 1e-6)  # (B, L)
    dice = dice.mean(1) if known is None else (dice * known).sum(1) / known.sum(1)
    return cross_entropy / valid.sum((1, 2)).clamp(min=1), dice


def _fold_into_background(log_p: Tensor, known: Tensor) -> Tensor:
    """Applies the marginal loss (Shi et al., 2021): background may be any unannotated class."""
    unknown = log_p[:, 1:].masked_fill(known[:, 1:, None], -torch.inf)
    background = torch.cat([log_p[:, :1], unknown], dim=1).logsumexp(1, keepdim=True)
    return torch.cat([background, log_p[:, 1:]], dim=1)


def plan_network(config: SegmentConfig, shape: list[float], spacing_mm: Spacing) -> Tree:
    """`shape` and `spacing_mm` are the medians of the preprocessed scans."""
    plan: Tree = {}
    fixed = None if config.crop == "auto" else config.crop
    is_2d, is_for_images = is_single_slice(spacing_mm), config.network in IMAGE_ENCODERS
    if is_2d and (config.network == "hybrid" or (fixed and fixed[2] != 1)):
        raise UserError(
            "2D images need network=unet or a 2D --init, and a crop such as [256,256,1]."
        )
    if is_for_images and not is_2d:
        raise UserError(f"network={config.network} is for 2D images. Use unet or hybrid.")
    if config.network == "unet":
        plan["unet"] = plan_unet(config.unet, config, shape, spacing_mm)
    multiple = config.changed(plan).patch_size_multiple
    # Instance norm needs more than one voxel at the coarsest level.
    smallest = (multiple[0] * 2, multiple[1], multiple[2])
    patch_size = fixed or fit_patch_size(shape, config.crop_voxels, multiple)
    if fixed and (any(np.mod(fixed, multiple)) or fixed == multiple):
        raise UserError(
            f"crop is {list(fixed)}, but this network needs multiples of {list(multiple)}, "
            f"and at least {list(smallest)}."
        )
    return plan | {"crop": smallest if patch_size == multiple else patch_size}


def plan_augmentation(config: SegmentConfig, data: TrainingData[CachedVolume]) -> Tree:
    """Flips and rotates images freely if nothing in them has an orientation."""
    augment, is_free = config.augment, config.any_orientation
    is_sided = data.dimensions == 3 or any(map(other_side, data.labels.values()))
    if is_free == "auto":
        is_free = not is_sided and data.train[0].checked.stats.modalities == COLOUR
    if is_sided and (is_free or augment.flip[0] or augment.rotation_degrees > MAX_SIDED_DEGREES):
        raise UserError(
            "this augmentation would swap left and right. For volumes, and for labels that name a "
            "side, augment.flip must start with 0, augment.rotation_degrees can be at most "
            f"{MAX_SIDED_DEGREES}, and any_orientation must be false."
        )
    free = {"flip": (0.5, 0.5, 0), "rotation_degrees": 180, "warp": max(augment.warp, 0.8)}
    return {"any_orientation": is_free} | ({"augment": free} if is_free else {})


TRAINING = SegmentTraining
