"""Segmentation training on patches, with Dice plus cross-entropy and deep supervision.

The patch size and the U-Net are planned from the data, by nnU-Net's rules (Isensee et al., 2021).
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from medloom.core.errors import UserError
from medloom.core.settings import Shape, Spacing, Tree, resolved
from medloom.data.augmentation import patches
from medloom.data.labels import IGNORED, class_numbers, labelled_in
from medloom.data.masks import classes_of_overlaps
from medloom.data.preprocessing.fingerprint import fit_patch_size
from medloom.data.preprocessing.registry import preprocessor_of
from medloom.data.preprocessing.resample import Resample, Resample2d
from medloom.data.preprocessing.volumes import CachedVolume
from medloom.data.training_data import TrainingData
from medloom.engine.method import Batch
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.io.volume import Array, is_single_slice
from medloom.methods.base import Training
from medloom.methods.segment.settings import SegmentConfig, SegmentModel
from medloom.networks.encoders.base import Encoder
from medloom.networks.encoders.families import ENCODERS, encoder_of
from medloom.networks.encoders.hybrid import HybridEncoder
from medloom.networks.encoders.residual_unet import ResidualUNetEncoder
from medloom.networks.heads import EncoderDecoder, Segmenter
from medloom.networks.ops.norms import at_least_float32
from medloom.networks.settings import UNetSettings
from medloom.tasks.segmentation.task import Segmentation

MIN_FEATURE_MAP_SIDE = 4


class SegmentTraining(Training[SegmentConfig, CachedVolume]):
    task, preprocessors = Segmentation, (Resample, Resample2d)
    encoders = (ResidualUNetEncoder, HybridEncoder)
    init_hint = "Give a hyspark or segment model for volumes, or a 2D segment model for images."
    on_host, ragged = patches.PATCH_HOST_KEYS, patches.PATCH_RAGGED_KEYS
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
        # Muon's large updates suit only randomly initialised weights.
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
        patch_size, orientation = resolved(config.crop), scan.checked.case.orientation
        location = patches.draw_location(
            scan.shape, patch_size, scan.spacing_mm, centre, config.augment, rng, orientation
        )
        values = patches.read_box(scan.mask()[None], location, IGNORED, np.intp)
        return patches.patch_sample(scan.image(), location, config.augment, rng) | {
            "classes": torch.from_numpy(self._classes(scan).astype(np.float32)[values.numpy()]),
            "known": torch.tensor([True, *labelled_in(scan.checked.labels, self.data.labels)]),
        }

    def augment(self, batch: Batch) -> Batch:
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
        for logits in network.logits_by_scale(batch["image"]):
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
    if is_single_slice(spacing_mm) and (config.network != "unet" or (fixed and fixed[2] != 1)):
        raise UserError("2D images need network=unet, and a crop such as [256,256,1].")
    if config.network == "unet":
        even = (2, 2, 1 if is_single_slice(spacing_mm) else 2)
        estimate = fixed or fit_patch_size(shape, config.crop_voxels, even)
        plan["unet"] = _plan_unet(config.unet, estimate, spacing_mm, exact=fixed is not None)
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


def _plan_unet(settings: UNetSettings, patch_size: Shape, spacing_mm: Spacing, exact: bool) -> Tree:
    strides = settings.strides
    if strides == "auto":
        strides = _strides(patch_size, spacing_mm, len(settings.widths) - 1, exact)
    spacings = np.cumprod([spacing_mm, *strides], axis=0)
    # Once an axis's spacing has caught up with the others', it keeps its full kernel.
    caught_up = np.logical_or.accumulate(spacings < 2 * spacings.min(1, keepdims=True))
    caught_up |= spacings <= np.median(spacings, axis=1, keepdims=True)
    kernels = np.where(caught_up, 3, 1).tolist() if settings.kernels == "auto" else settings.kernels
    return {"strides": strides, "kernels": kernels}


def _strides(
    patch_size: Shape, spacing_mm: Spacing, max_strides: int, exact: bool
) -> tuple[Shape, ...]:
    """With `exact`, the patch size cannot be rounded later, so odd sides are not halved."""
    sides, spacing = np.array(patch_size), np.array(spacing_mm)
    strides: list[Shape] = []
    while len(strides) < max_strides:
        halvable = (sides >= 2 * MIN_FEATURE_MAP_SIDE) & ~(exact & (sides % 2 == 1))
        if not halvable.any():
            break
        stride = np.where(halvable & (spacing < 2 * spacing[halvable].min()), 2, 1)
        sides, spacing = -(-sides // stride), spacing * stride
        x, y, z = stride.tolist()
        strides.append((x, y, z))
    return tuple(strides) or ((1, 1, 1),)


TRAINING = SegmentTraining
