"""SAT's training on many data sets at once, with each structure prompted by its name."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from medloom.core.settings import Tree, resolved
from medloom.core.tensors import to_device
from medloom.data.augmentation import patches
from medloom.data.preprocessing.volumes import CachedVolume
from medloom.data.training_data import TrainingData
from medloom.engine.method import Batch
from medloom.io.files import UnusableFile
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.methods.sat.augmentation import (
    AUGMENTATION_HOST_KEYS,
    augment_intensities,
    draw_augmentation,
    zoomed,
)
from medloom.methods.sat.masks import MaskPacker, is_annotated, unpack_masks
from medloom.methods.sat.network import Sat, level_weights, mask_losses
from medloom.methods.sat.settings import SatConfig, SatModel
from medloom.methods.sat.term_training import (
    IMAGE_PARTS,
    TEXT_PARTS,
    TermTraining,
    check_patch_size,
)
from medloom.methods.sat.vocabulary import (
    draw_centre,
    draw_prompts,
    present,
    scan_weights,
)
from medloom.tasks.prompted_segmentation.task import PromptedSegmentation

LOSS_NAMES = ("dice", "dice_of_absent", "bce")
"""An absent structure's Dice loss stays near 1 whatever is predicted, so it is logged apart."""


class SatTraining(TermTraining[SatConfig]):
    task = PromptedSegmentation
    on_host = ("texts", *patches.PATCH_HOST_KEYS, *AUGMENTATION_HOST_KEYS)
    ragged = (*patches.PATCH_RAGGED_KEYS, "grain")

    def __init__(
        self, config: SatConfig, data: TrainingData[CachedVolume], init: ModelFolder | None
    ) -> None:
        assert init is not None
        has_atlas = init.info.settings.get("atlas_stage", True)  # only a knowledge model lacks it
        if config.text.train_projection == "auto":
            is_untrained = not (has_atlas or init.info.steps)
            config = config.changed({"text": {"train_projection": is_untrained}})
        if config.inherit_encoder and not has_atlas:
            raise UnusableFile(
                init.path, "has no trained image encoder. Set inherit_encoder=false."
            )
        super().__init__(config, data, init)
        patch_size = resolved(self.config.crop)
        weights = scan_weights(data.train, self.vocabulary, patch_size, config.sampling)
        self.summed_weights = weights.cumsum()
        self.max_prompts = min(config.sampling.prompts, len(self.vocabulary.terms))
        self._packer = MaskPacker(map(self.vocabulary.structures, data.train), self.max_prompts)
        self.has_ignored = any(scan.checked.case.source.ignore is not None for scan in data.train)
        self._frozen_texts: Tensor | None = None

    @staticmethod
    def network_for(info: ModelInfo) -> Sat:
        return Sat(SatModel.model_validate(info.settings))

    @staticmethod
    def network_settings(init: ModelFolder) -> Tree:
        return TermTraining.text_settings(init)

    @staticmethod
    def default_settings(init: ModelFolder) -> Tree:
        defaults, settings = TermTraining.default_settings(init), init.info.settings
        if "decoder" not in settings:
            return defaults
        sizes = {key: value for key, value in settings["decoder"].items() if key != "dropout"}
        return defaults | {"unet": settings["unet"], "decoder": sizes}

    @staticmethod
    def plan(config: SatConfig, data: TrainingData[CachedVolume]) -> Tree:
        if config.window.size:
            check_patch_size("window.size", config.window.size, config.unet.token_size)
        return TermTraining.plan_patch_size(config, data)

    def inherited_parts(self, network: nn.Module) -> tuple[str, ...]:
        image = IMAGE_PARTS if self.config.inherit_encoder else ()
        return tuple(dict.fromkeys((*super().inherited_parts(network), *image)))

    def unfitting_tensors(self, network: nn.Module, weights: Mapping[str, Tensor]) -> set[str]:
        """The user may resize a SAT model's U-Net or decoder, as with SAT's `partial_load`."""
        if self.init.info.method != self.info.method:
            return set()
        state = network.state_dict()
        return {
            key
            for key in state.keys() | weights.keys()
            if key.partition(".")[0] not in TEXT_PARTS
            and not (key in state and key in weights and state[key].shape == weights[key].shape)
        }

    def begin(self, network: nn.Module) -> None:
        assert isinstance(network, Sat)
        text = self.config.text
        # A knowledge model is standardised over all anatomy, in which these few terms lie close.
        if text.standardise and text.train_projection and self.init.info.method != self.info.method:
            pooled = self.as_model(network).pooled(self.vocabulary.texts)
            network.text_projection.standardise(pooled)

    def sample(self, case: int, rng: np.random.Generator) -> Batch:
        config, scan = self.config, self.data.train[case]
        structures, patch_size = self.vocabulary.structures(scan), resolved(config.crop)
        centre = draw_centre(scan, structures, config.sampling, rng)
        padded = np.maximum(scan.shape, patch_size).tolist()  # at the high ends, as in inference
        location = patches.draw_location(
            padded, patch_size, scan.spacing_mm, centre, config.augment, rng
        )
        modalities = scan.checked.stats.modalities
        channel = rng.integers(len(modalities))
        sample = patches.patch_sample(
            scan.image()[channel : channel + 1], location, config.augment, rng
        )
        sample |= draw_augmentation(patch_size, config.variation, rng)
        # The mask is augmented here, because the prompts depend on the structures left in it.
        classes = patches.crop_mask(scan.mask(), location, outside=0).float()
        mask = zoomed(classes, sample["zoom"].item(), "nearest").short().numpy()
        terms = draw_prompts(structures, present(structures, np.unique(mask)), config.sampling, rng)
        texts = [self.vocabulary.draw_text(term, rng) for term in terms]
        sample |= self._packer.pack(mask, structures, terms)
        return sample | {
            "texts": torch.tensor(texts + [-1] * (self.max_prompts - len(texts))),
            "modality": torch.tensor([config.modalities.index(modalities[channel])]),
        }

    def augment(self, batch: Batch) -> Batch:
        batch = patches.augment_patches(batch, resolved(self.config.crop))
        masks = {"targets": unpack_masks(batch), "counted": is_annotated(batch)}
        return batch | masks | {"image": augment_intensities(batch)}

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return dict.fromkeys(LOSS_NAMES, (batch["texts"] >= 0).sum())

    def losses(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        assert isinstance(network, Sat)
        queries = network.queries(self._pooled(network, batch["texts"]), batch["modality"])
        levels = network.vectors_and_features(batch["image"], queries, len(network.mask_heads))
        counts, parts = (batch["texts"] >= 0).sum(1).tolist(), []
        for level, weight in enumerate(level_weights(len(levels))):
            coarse = (..., *[slice(None, None, 2**level)] * 3)
            prompts, maps = levels[level]
            # Split the batch with channels last, or the gradient would have the other layout.
            maps = maps.movedim(1, -1)
            samples = zip(prompts, maps, batch["targets"], batch["counted"], counts, strict=True)
            for vectors, features, targets, counted, count in samples:
                valid = counted[coarse] if self.has_ignored else None
                targets = targets[:count][coarse]
                losses = mask_losses(vectors[:count], features.movedim(-1, 0), targets, valid)
                dices, bces = weight * losses
                is_present = targets.flatten(1).any(1)
                terms = [dices * is_present, dices * ~is_present, self.config.bce_weight * bces]
                parts.append(torch.stack(terms).sum(1))
        return dict(zip(LOSS_NAMES, torch.stack(parts).sum(0), strict=True))

    def _pooled(self, network: Sat, texts: Tensor) -> Tensor:
        """Embeds texts by vocabulary index. A frozen encoder embeds each only once in a run."""
        if self.config.text.trained_layers:
            used, inverse = texts.clamp(min=0).unique(return_inverse=True)
            pooled = network.pooled(self.ids[used])
            return pooled[to_device(inverse, pooled.device)]
        if self._frozen_texts is None:
            self._frozen_texts = self.as_model(network).pooled(self.vocabulary.texts)
        return self._frozen_texts[to_device(texts, self._frozen_texts.device)]


TRAINING = SatTraining
