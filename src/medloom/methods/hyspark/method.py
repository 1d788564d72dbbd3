"""Hide three quarters of a crop's patches, and learn to paint them in."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from medloom.core import ranks
from medloom.core.errors import UserError
from medloom.core.seeds import generator
from medloom.core.settings import Tree, resolved
from medloom.data.augmentation.patches import (
    PATCH_HOST_KEYS,
    PATCH_RAGGED_KEYS,
    augment_patches,
    crop_mask,
    draw_location,
    patch_sample,
)
from medloom.data.labels import IGNORED
from medloom.data.preprocessing.fingerprint import fit_patch_size
from medloom.data.preprocessing.registry import preprocessor_of
from medloom.data.preprocessing.resample import Resample
from medloom.data.preprocessing.volume_cache import CachedVolume
from medloom.data.settings import AugmentSettings
from medloom.data.training_data import TrainingData
from medloom.engine.batches import collate_samples
from medloom.engine.method import Batch, Scores, Validation
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.methods.base import Training
from medloom.methods.hyspark.loss import patch_statistics, squared_error
from medloom.methods.hyspark.network import HySparK
from medloom.methods.hyspark.settings import HySparKConfig, HySparKModel
from medloom.networks.encoders.families import encoder_of
from medloom.networks.encoders.hybrid import HybridEncoder
from medloom.networks.encoders.sparse import VisiblePatches, to_voxels
from medloom.report.figures import reconstruction_figure
from medloom.report.page import Section
from medloom.tasks.bootstrap import estimate, with_interval
from medloom.tasks.embedding.task import Embedding
from medloom.tasks.segmentation.metrics import mean_of_defined


class HySparKTraining(Training[HySparKConfig, CachedVolume]):
    task, preprocessors, encoders = Embedding, (Resample,), (HybridEncoder,)
    init_hint = "HySparK needs a hybrid encoder. Leave --init out."
    on_host, ragged = PATCH_HOST_KEYS, PATCH_RAGGED_KEYS
    paper = (
        'Tang et al., "HySparK: Hybrid Sparse Masking for Large Scale Medical Image Pre-Training", '
        "MICCAI 2024, arXiv:2408.05815."
    )

    @staticmethod
    def network_for(info: ModelInfo) -> nn.Module:
        settings = HySparKModel.model_validate(info.settings)
        if settings.decoder_width is None:
            return nn.ModuleDict({"encoder": encoder_of(info).module})
        return HySparK(preprocessor_of(info).channels, settings.encoder, settings.decoder_width)

    @staticmethod
    def network_settings(init: ModelFolder) -> Tree:
        given = init.info.settings
        return {key: given[key] for key in ("encoder", "decoder_width") if given.get(key)}

    @staticmethod
    def plan(config: HySparKConfig, data: TrainingData[CachedVolume]) -> Tree:
        patch, crop = config.encoder.patch, config.crop
        if crop == "auto":
            crop = fit_patch_size(data.median_shape(), config.crop_voxels, (patch,) * 3)
        patches = math.prod(crop) // patch**3
        if not 0 < _shown_count(patches, config) < patches:
            raise UserError(
                f"a crop of {crop} has {patches} patches of {patch}³ voxels, too few to hide "
                f"{config.mask_ratio:.0%} of them. "
                "Set a larger crop or a finer preparation.spacing_mm."
            )
        return {"crop": crop}

    def sample(self, case: int, rng: np.random.Generator) -> Batch:
        return self._sample(self.data.train[case], self.config.augment, rng)

    def _sample(
        self, case: CachedVolume, augment: AugmentSettings, rng: np.random.Generator
    ) -> Batch:
        crop, patch = resolved(self.config.crop), self.config.encoder.patch
        centre = case.draw_centre(labelled=False, rng=rng)
        placement = draw_location(case.shape, crop, case.spacing_mm, centre, augment, rng)
        sample = patch_sample(case.image(), placement, augment, rng)

        hidden = torch.ones(1, *(side // patch for side in crop), dtype=torch.bool)
        shown = np.sort(
            rng.choice(hidden.numel(), _shown_count(hidden.numel(), self.config), replace=False)
        )
        hidden.view(-1)[shown] = False
        in_scan = crop_mask(np.broadcast_to(0, case.shape), placement) != IGNORED
        return sample | {
            "shown": torch.from_numpy(shown),
            "scored": to_voxels(hidden, patch)[0] & in_scan,
        }

    def augment(self, batch: Batch) -> Batch:
        return augment_patches(batch, resolved(self.config.crop))

    def losses(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        reconstruction = network(batch["image"], self._visible(batch))
        patch = self.config.encoder.patch
        return {"error": squared_error(reconstruction, batch["image"], batch["scored"], patch)}

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return {"error": batch["scored"].sum()}

    def _visible(self, batch: Batch) -> VisiblePatches:
        x, y, z = (side // self.config.encoder.patch for side in batch["image"].shape[2:])
        return VisiblePatches(batch["shown"], (x, y, z))

    def validate(self, network: nn.Module, cases: Sequence[int]) -> Validation:
        """An encoder predicts nothing, so it is validated by its reconstruction loss."""

        def loss(case: int) -> Scores:
            batch = self._fixed_batch(network, self.data.val[case], case)
            error = self.losses(network, batch)["error"] / self.counts(batch)["error"]
            return {"loss": float(error)}

        rows = ranks.distribute(partial(map, loss), cases)
        mean = mean_of_defined(row["loss"] for row in rows)
        return Validation(
            {} if math.isnan(mean) else {"loss": mean}, dict(zip(cases, rows, strict=True))
        )

    def score_table(self, network: nn.Module, validation: Validation) -> list[dict[str, str]]:
        if not validation.scores:
            return []
        losses = np.array([[row["loss"]] for row in validation.by_case.values()])
        patients = [self.data.val[case].checked.case.patient_key for case in validation.by_case]
        mean, count = with_interval(estimate(losses, patients)), np.isfinite(losses).sum()
        return [{"Score": "loss", "Mean (95% interval)": mean, "Cases": str(count)}]

    def _fixed_batch(self, network: nn.Module, case: CachedVolume, index: int) -> Batch:
        """The same crop and mask at every validation, and in every run."""
        weight = next(network.parameters())
        sample = self._sample(case, AugmentSettings(), generator(0, "validation", index))
        batch = self.augment(collate_samples([sample], self.ragged))
        batch["image"] = batch["image"].to(weight.dtype)
        return {key: value.to(weight.device) for key, value in batch.items()}

    def sections(self, network: nn.Module, validation: Validation) -> list[Section]:
        cases, patch = self.data.val or self.data.train, self.config.encoder.patch
        figures = []
        for index in sorted({0, len(cases) // 2, len(cases) - 1}):
            batch = self._fixed_batch(network, cases[index], index)
            image, visible = batch["image"], self._visible(batch)
            mean, deviation = patch_statistics(image, batch["scored"], patch)
            painted = network(image, visible) * deviation + mean
            arrays = (
                part[0, 0].cpu().numpy()
                for part in (image, to_voxels(visible.mask(), patch), painted)
            )
            title = f"{cases[index].checked.case.name} ({cases[index].checked.case.split})"
            figures.append(reconstruction_figure(title, cases[index].spacing_mm, *arrays))
        return [Section("Cases", figures=figures)]


def _shown_count(patches: int, config: HySparKConfig) -> int:
    return round(patches * (1 - config.mask_ratio))


TRAINING = HySparKTraining
