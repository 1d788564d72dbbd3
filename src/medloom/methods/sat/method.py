"""SAT's training on many data sets at once, with each structure prompted by its name."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.core.console import note
from medloom.core.settings import Tree, resolved
from medloom.core.tensors import to_device
from medloom.data.augmentation import patches
from medloom.data.preprocessing.protocols import protocol_index
from medloom.data.preprocessing.resample_channels import ResampleChannels
from medloom.data.preprocessing.volumes import CachedVolume
from medloom.data.training_data import TrainingData
from medloom.engine.method import Batch, Update
from medloom.engine.settings import BatchSize
from medloom.io.files import UnusableFile
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.methods.global_batch import GlobalBatchObjective
from medloom.methods.planning.patch_size import check_patch_size
from medloom.methods.sat.augmentation import (
    AUGMENTATION_HOST_KEYS,
    augment_intensities,
    draw_augmentation,
    zoomed,
)
from medloom.methods.sat.loss import LOSS_NAMES, batch_losses, named_losses, patch_terms
from medloom.methods.sat.masks import MaskPacker, is_annotated, unpack_masks
from medloom.methods.sat.network import Sat
from medloom.methods.sat.patch_groups import (
    PatchGroups,
    patch_size_multiple,
    plan_protocol_crops,
    with_prefix,
)
from medloom.methods.sat.settings import SatConfig, SatModel
from medloom.methods.sat.term_training import IMAGE_PARTS, TEXT_PARTS, TermTraining
from medloom.methods.sat.vocabulary import draw_centre, draw_prompts, present, scan_weights
from medloom.networks.settings import PlainUNetSettings
from medloom.tasks.prompted_segmentation.task import PromptedSegmentation


class SatTraining(TermTraining[SatConfig]):
    task = PromptedSegmentation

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
        if config.inherit_encoder:
            unet = PlainUNetSettings.model_validate(init.info.settings["unet"])
            if unet.residual != config.unet.residual:
                note("The U-Net is that of --init, since its encoder is inherited.")
                config = config.changed({"unet": unet.tree()})
        super().__init__(config, data, init)
        self.info = self.info.model_copy(update={"label_protocols": self._label_protocols()})
        self.groups = PatchGroups(self.config, data.train, ResampleChannels(self.info))
        for data_set in config.data_sets.values():
            self.vocabulary.without_voxels(data_set.absent)  # which refuses an unknown term early
        self.on_host = self.groups.keys(
            ["texts", *patches.PATCH_HOST_KEYS, *AUGMENTATION_HOST_KEYS]
        )
        self.ragged = self.groups.keys([*patches.PATCH_RAGGED_KEYS, "grain"])
        patch_sizes = [*map(self.groups.patch_size, range(len(data.train)))]
        weights = scan_weights(data.train, self.vocabulary, patch_sizes, config.sampling)
        self.summed_weights = weights.cumsum()
        self.max_prompts = min(config.sampling.prompts, len(self.vocabulary.terms))
        self._packer = MaskPacker(map(self.vocabulary.structures, data.train), self.max_prompts)
        self.has_ignored = any(scan.checked.case.source.ignore is not None for scan in data.train)
        self._frozen_texts: Tensor | None = None

    def _label_protocols(self) -> dict[int, tuple[int, ...]]:
        protocols, seen = resolved(self.config.preparation.protocols), defaultdict(set)
        for scan in self.data.train if protocols else ():
            index = protocol_index(protocols, scan.checked.stats.modalities[0], scan.grid)
            for term in self.vocabulary.structures(scan):
                seen[term + 1].add(index)
        return {label: tuple(sorted(indices)) for label, indices in seen.items()}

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
        trained = SatModel.model_validate(settings)
        decoder = trained.decoder.model_dump(mode="json", exclude={"dropout"})
        return defaults | {"unet": trained.unet.tree(), "decoder": decoder}

    @staticmethod
    def plan(config: SatConfig, data: TrainingData[CachedVolume]) -> Tree:
        config = config.changed(plan_protocol_crops(config, data.train))
        sizes = {f"data_sets.{name}.crop": entry.crop for name, entry in config.data_sets.items()}
        sizes |= {f"protocol_crops.{n}": x for n, x in enumerate(resolved(config.protocol_crops))}
        for key, size in (sizes | {"window.size": config.window.size}).items():
            if size:
                check_patch_size(key, size, patch_size_multiple(size, config.unet))
        return config.tree() | TermTraining.plan_patch_size(config, data)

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
        # A knowledge model was standardised on all anatomy, which leaves these few terms too close.
        if text.standardise and text.train_projection and self.init.info.method != self.info.method:
            pooled = self.as_model(network).pooled(self.vocabulary.texts)
            network.text_projection.standardise(pooled)

    def sample(self, case: int, rng: np.random.Generator) -> Batch:
        config, scan = self.config, self.data.train[case]
        structures, group = self.vocabulary.structures(scan), self.groups.by_scan[case]
        structures = self.vocabulary.without_voxels(group.absent) | structures
        patch_size = self.groups.patch_size(case)
        centre = draw_centre(scan, structures, config.sampling, rng)
        padded = np.maximum(scan.shape, patch_size).tolist()  # at the high ends, as in inference
        location = patches.draw_location(
            padded, patch_size, scan.spacing_mm, centre, group.augment, rng
        )
        modalities = scan.checked.stats.modalities
        channel = rng.integers(len(modalities))
        sample = patches.patch_sample(
            scan.image()[channel : channel + 1], location, group.augment, rng
        )
        sample |= draw_augmentation(patch_size, group.variation, rng)
        # The mask is augmented here, because the prompts depend on the structures left in it.
        classes = patches.crop_mask(scan.mask(), location, outside=0).float()
        mask = zoomed(classes, sample["zoom"].item(), "nearest").short().numpy()
        terms = draw_prompts(structures, present(structures, np.unique(mask)), config.sampling, rng)
        texts = [self.vocabulary.draw_text(term, rng) for term in terms]
        sample |= self._packer.pack(mask, structures, terms)
        padding = [-1] * (self.max_prompts - len(texts))
        sample["texts"], sample["terms"] = torch.tensor([texts + padding, terms + padding])
        sample["modality"] = torch.tensor([config.modalities.index(modalities[channel])])
        return self.groups.sample(case, sample)

    def augment(self, batch: Batch) -> Batch:
        augmented: Batch = {}
        for prefix, patch_size, part in self.groups.split(batch):
            part = patches.augment_patches(part, patch_size)
            part |= {"targets": unpack_masks(part), "counted": is_annotated(part)}
            augmented |= with_prefix(prefix, part | {"image": augment_intensities(part)})
        return augmented

    def updates(self, stage: int, size: BatchSize) -> Sequence[Update]:
        return [Update(BatchDice(self) if self.config.batch_dice else self, size)]

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        texts = torch.cat([part["texts"] for *_, part in self.groups.split(batch)])
        return dict.fromkeys(LOSS_NAMES, (texts >= 0).sum())

    def losses(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        terms = torch.cat([*self.loss_terms_by_sample(network, batch)], dim=2)
        return named_losses(terms, self.config.bce_weight)

    def loss_terms_by_sample(self, network: nn.Module, batch: Batch) -> Iterator[Tensor]:
        """Yields each sample's (levels, 4, prompts) terms of the loss."""
        assert isinstance(network, Sat)
        for *_, part in self.groups.split(batch):
            queries = network.queries(self._pooled(network, part["texts"]), part["modality"])
            levels = network.vectors_and_features(part["image"], queries, len(network.mask_heads))
            # Split the batch with channels last, or the gradient would have the other layout.
            outputs = [(vectors.unbind(), maps.movedim(1, -1).unbind()) for vectors, maps in levels]
            for n, count in enumerate((part["texts"] >= 0).sum(1).tolist()):
                sample = [(vectors[n][:count], maps[n].movedim(-1, 0)) for vectors, maps in outputs]
                terms = []
                for level in range(len(sample)):
                    coarse: Any = (..., *[slice(None, None, 2**level)] * 3)
                    valid = part["counted"][n][coarse] if self.has_ignored else None
                    fused = sample[level : level + network.fused_levels]
                    terms.append(patch_terms(fused, part["targets"][n, :count][coarse], valid))
                yield torch.stack(terms)

    def _pooled(self, network: Sat, texts: Tensor) -> Tensor:
        """Embeds texts by vocabulary index. A frozen encoder embeds each only once in a run."""
        if self.config.text.trained_layers:
            used, inverse = texts.clamp(min=0).unique(return_inverse=True)
            pooled = network.pooled(self.ids[used])
            return pooled[to_device(inverse, pooled.device)]
        if self._frozen_texts is None:
            self._frozen_texts = self.as_model(network).pooled(self.vocabulary.texts)
        return self._frozen_texts[to_device(texts, self._frozen_texts.device)]


class BatchDice(GlobalBatchObjective):
    training: SatTraining

    def embed(self, network: nn.Module, batch: Batch) -> Batch:
        training, terms = self.training, self.training.loss_terms_by_sample(network, batch)
        padded = [F.pad(sample, (0, training.max_prompts - sample.shape[2])) for sample in terms]
        structures = [part["terms"] for *_, part in training.groups.split(batch)]
        return {"loss_terms": torch.stack(padded), "structures": torch.cat(structures)}

    def losses(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        terms, structures = batch["loss_terms"].movedim(0, 2).flatten(2), batch["structures"]
        means = batch_losses(terms, structures.flatten(), self.training.config.bce_weight)
        return {name: len(structures) * mean for name, mean in means.items()}


TRAINING = SatTraining
