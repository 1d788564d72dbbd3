"""HySparK's training: mask most tokens of a training patch, and reconstruct their voxels.

The paper calls the masked cubes patches. Here they are tokens, and a patch is a sample (`crop`).
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from medloom.core import ranks
from medloom.core.errors import UserError
from medloom.core.results import format_size
from medloom.core.seeds import generator
from medloom.core.settings import Shape, Tree, resolved
from medloom.data.augmentation import patches
from medloom.data.labels import IGNORED
from medloom.data.preprocessing.resample import Resample
from medloom.data.preprocessing.volumes import CachedVolume
from medloom.data.settings import AugmentSettings
from medloom.data.training_data import TrainingData
from medloom.engine.batches import collate_samples
from medloom.engine.method import Batch, Scores, Validation
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.methods.base import Training
from medloom.methods.hyspark.network import HySparK, squared_error, token_statistics
from medloom.methods.hyspark.settings import HySparKConfig, HySparKModel
from medloom.methods.hyspark.sparse_unet import SparseUNet
from medloom.methods.planning.memory import pass_memory_gb
from medloom.methods.planning.planner import Fingerprint, plan_scan_size, plan_training
from medloom.methods.planning.resources import Resources
from medloom.networks.encoders.base import Encoder
from medloom.networks.encoders.families import ENCODERS, encoder_of
from medloom.networks.encoders.hybrid import HybridEncoder, VisiblePatches, to_voxels
from medloom.networks.encoders.residual_unet import ResidualUNetEncoder
from medloom.report.figures import reconstruction_figure
from medloom.report.page import Section
from medloom.tasks.embedding.task import Embedding
from medloom.tasks.intervals import NON_NEGATIVE, estimate, with_interval
from medloom.tasks.segmentation.metrics import mean_of_defined


class HySparKTraining(Training[HySparKConfig, CachedVolume]):
    task, preprocessors, encoders = Embedding, (Resample,), (HybridEncoder, ResidualUNetEncoder)
    init_hint = "HySparK needs a hybrid or a U-Net encoder. Leave --init out."
    on_host, ragged = patches.PATCH_HOST_KEYS, patches.PATCH_RAGGED_KEYS
    paper = (
        'Tang et al., "HySparK: Hybrid Sparse Masking for Large Scale Medical Image Pre-Training", '
        'MICCAI 2024, arXiv:2408.05815. For the U-Net: Wald et al., "Revisiting MAE pre-training '
        'for 3D medical image segmentation", CVPR 2025, arXiv:2410.23132.'
    )

    @staticmethod
    def network_for(info: ModelInfo) -> nn.Module:
        settings = HySparKModel.model_validate(info.settings)
        if settings.network == "unet":
            return SparseUNet(encoder_of(info), info.channels)
        if settings.decoder_width is None:
            return Training.network_for(info)
        return HySparK(info.channels, settings.encoder, settings.decoder_width)

    def encoder_family(self) -> type[Encoder[Any]]:
        return ENCODERS[self.config.network]

    @staticmethod
    def network_settings(init: ModelFolder) -> Tree:
        settings = Training.network_settings(init) | {"network": init.info.encoder}
        width = init.info.settings.get("decoder_width")
        return settings | ({"decoder_width": width} if width else {})

    @staticmethod
    def plan_preprocessing(config: HySparKConfig, dimensions: int) -> Tree:
        return plan_scan_size(config, Resources.of(config), dimensions)

    @staticmethod
    def plan(config: HySparKConfig, data: TrainingData[CachedVolume]) -> Tree:
        memory_gb = partial(_memory_gb, channels=len(data.train[0].checked.stats.modalities))
        config, _ = plan_training(config, Fingerprint.of(data), Resources.of(config), memory_gb)
        tokens = math.prod(_token_grid(config))
        if not 0 < _visible_count(tokens, config) < tokens:
            raise UserError(
                f"a patch size of {config.crop} holds {tokens} tokens of "
                f"{format_size(config.patch_size_multiple)} voxels, too few to mask "
                f"{config.mask_ratio:.0%} of them. Set a larger crop or a finer "
                "preparation.spacing_mm."
            )
        return config.tree()

    def sample(self, case: int, rng: np.random.Generator) -> Batch:
        return self._sample(self.data.train[case], self.config.augment, rng)

    def _sample(
        self, case: CachedVolume, augment: AugmentSettings, rng: np.random.Generator
    ) -> Batch:
        patch_size, token_size = resolved(self.config.crop), self.config.patch_size_multiple
        centre = case.draw_centre(labelled=False, rng=rng)
        location = patches.draw_location(
            case.shape, patch_size, case.spacing_mm, centre, augment, rng
        )
        sample = patches.patch_sample(case.image(), location, augment, rng)

        masked = torch.ones(1, *_token_grid(self.config), dtype=torch.bool)
        tokens = masked.numel()
        visible = np.sort(rng.choice(tokens, _visible_count(tokens, self.config), replace=False))
        masked.view(-1)[visible] = False
        in_scan = patches.crop_mask(np.broadcast_to(0, case.shape), location) != IGNORED
        scored = to_voxels(masked, token_size)[0] & in_scan
        return sample | {"shown": torch.from_numpy(visible), "scored": scored}

    def augment(self, batch: Batch) -> Batch:
        return patches.augment_patches(batch, resolved(self.config.crop))

    def losses(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        reconstruction = network(batch["image"], self._visible(batch))
        token_size = self.config.patch_size_multiple
        return {"error": squared_error(reconstruction, batch["image"], batch["scored"], token_size)}

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return {"error": batch["scored"].sum()}

    def _visible(self, batch: Batch) -> VisiblePatches:
        return VisiblePatches(batch["shown"], _token_grid(self.config))

    def validate(self, network: nn.Module, cases: Sequence[int]) -> Validation:
        """An encoder predicts nothing, so it is validated by its reconstruction loss."""

        def loss(case: int) -> Scores:
            batch = self._fixed_batch(network, self.data.val[case], case)
            error = self.losses(network, batch)["error"] / self.counts(batch)["error"]
            return {"loss": float(error)}

        rows = ranks.distribute(partial(map, loss), cases)
        mean = mean_of_defined(row["loss"] for row in rows)
        by_case = dict(zip(cases, rows, strict=True))
        return Validation({} if math.isnan(mean) else {"loss": mean}, by_case)

    def score_table(self, network: nn.Module, validation: Validation) -> list[dict[str, str]]:
        if not validation.scores:
            return []
        losses = np.array([[row["loss"]] for row in validation.by_case.values()])
        patients = [self.data.val[case].checked.case.patient_key for case in validation.by_case]
        mean = with_interval(estimate(losses, patients, NON_NEGATIVE))
        count = np.isfinite(losses).sum()
        return [{"Score": "loss", "Mean (95% interval)": mean, "Cases": str(count)}]

    def _fixed_batch(self, network: nn.Module, case: CachedVolume, index: int) -> Batch:
        """Returns the same patch and mask at every validation, and in every run."""
        weight = next(network.parameters())
        sample = self._sample(case, AugmentSettings(), generator(0, "validation", index))
        batch = self.augment(collate_samples([sample], self.ragged))
        batch["image"] = batch["image"].to(weight.dtype)
        return {key: value.to(weight.device) for key, value in batch.items()}

    def sections(self, network: nn.Module, validation: Validation) -> list[Section]:
        cases, token_size = self.data.val or self.data.train, self.config.patch_size_multiple
        figures = []
        for index in sorted({0, len(cases) // 2, len(cases) - 1}):
            batch = self._fixed_batch(network, cases[index], index)
            image, visible = batch["image"], self._visible(batch)
            mean, std = token_statistics(image, batch["scored"], token_size)
            reconstruction = network(image, visible) * std + mean
            panels = image, to_voxels(visible.mask(), token_size), reconstruction
            arrays = (panel[0, 0].cpu().numpy() for panel in panels)
            title = f"{cases[index].checked.case.name} ({cases[index].checked.case.split})"
            figures.append(reconstruction_figure(title, cases[index].spacing_mm, *arrays))
        return [Section("Cases", figures=figures)]


def _token_grid(config: HySparKConfig) -> Shape:
    """A token is what one voxel of the encoder's coarsest level covers."""
    x, y, z = np.floor_divide(resolved(config.crop), config.patch_size_multiple).tolist()
    return x, y, z


def _memory_gb(config: HySparKConfig, patches: int, channels: int) -> float:
    def build(encoder: Encoder[Any]) -> nn.Module:
        if config.network == "unet":
            return SparseUNet(encoder, channels)
        return HySparK(channels, config.encoder, config.decoder_width)

    def losses(network: nn.Module, images: Tensor) -> dict[str, Tensor]:
        grid, token_size = _token_grid(config), config.patch_size_multiple
        shown = images.new_empty(patches, _visible_count(math.prod(grid), config), dtype=torch.long)
        reconstruction = network(images, VisiblePatches(shown, grid))
        return {"error": squared_error(reconstruction, images, images[:, :1] > 0, token_size)}

    return pass_memory_gb(config, patches, channels, build, losses)


def _visible_count(tokens: int, config: HySparKConfig) -> int:
    return round(tokens * (1 - config.mask_ratio))


TRAINING = HySparKTraining
