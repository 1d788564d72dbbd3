"""ACE-LoRA's contrastive training: each image is matched to its report, against other cases'."""

import math
from collections.abc import Hashable, Sequence
from functools import cached_property, partial

import numpy as np
import torch
import torch.nn.functional as F
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from medloom.core import ranks
from medloom.core.console import note
from medloom.core.errors import UserError, counted
from medloom.core.settings import Tree, resolved
from medloom.data.cases import Case
from medloom.data.labels import classes_of, label_key
from medloom.data.preprocessing.resize import CachedImage, Resize, normalise_images
from medloom.data.settings import ViewSettings
from medloom.data.text import Tokenizer, sample_sentences
from medloom.data.training_data import TrainingData
from medloom.engine.batches import evenly_spaced
from medloom.engine.hardware import Hardware
from medloom.engine.method import Batch, ContrastiveObjective
from medloom.io.files import absolute
from medloom.io.hub import DownloadFailed
from medloom.io.model_folder import OPEN_CLIP_CONFIG, ModelFolder, ModelInfo
from medloom.methods.ace_lora.heads import NewImageProjection
from medloom.methods.ace_lora.network import AceLora, label_guided_loss, shared_findings_loss
from medloom.methods.ace_lora.paired_base import paired_base
from medloom.methods.ace_lora.published_open_clip import open_clip_base
from medloom.methods.ace_lora.settings import AceConfig, AceModel
from medloom.methods.caching import CachingTraining
from medloom.methods.feature_cache import cached_features
from medloom.methods.image_training import ImageTraining
from medloom.networks.encoders.families import IMAGE_ENCODERS
from medloom.networks.pretrained import Base
from medloom.networks.weights import load_pretrained
from medloom.tasks.intervals import group_indices
from medloom.tasks.prompts import Prompt
from medloom.tasks.zero_shot.model import report_text
from medloom.tasks.zero_shot.task import ZeroShot

STANDARDISING_IMAGES = 128


class AceTraining(
    CachingTraining[AceConfig, CachedImage],
    ImageTraining[AceConfig, CachedImage],
    ContrastiveObjective,
):
    task, preprocessors, encoders = ZeroShot, (Resize,), (*IMAGE_ENCODERS.values(),)
    init_needs = ("text_encoder", "projection")
    init_hint = (
        "It needs a text tower: give a model of ace-lora or of `medloom import open-clip`. "
        "ace-lora-small takes an image encoder alone as --set base.image=MODEL."
    )
    on_host = (*ImageTraining.on_host, "ids")
    paper = (
        'Aydın, Yılmaz, Koç and Çukur, "ACE-LoRA: Graph-Attentive Context Enhancement for '
        'Parameter-Efficient Adaptation of Medical Vision-Language Models", 2026, '
        "arXiv:2603.17079. The folder also holds its base's weights, under the base's licence."
    )

    def __init__(
        self, config: AceConfig, data: TrainingData[CachedImage], init: ModelFolder | None
    ) -> None:
        assert init is not None
        super().__init__(config, data, init)
        self.base_digest, self.tokenizer_json = init.digest(), init.tokenizer()
        text, pad_id = config.text, resolved(config.text_encoder).pad_id
        self.tokenizer = Tokenizer(init.tokenizer(), text.length, pad_id)
        self.texts, held_out = (
            [report_text(image.checked.case.report or "", text) for image in part]
            for part in (data.train, data.val)
        )
        self.tokenizer.warn_of_truncation([*self.texts, *held_out], "reports")
        if not all(Prompt(name).is_in_words for name in data.classes.names):
            note("The labels are not words, so only `evaluate --prompt` can score them.")
        self.is_guided = config.label_guided and bool(data.classes.names)
        self.groups = self._groups()

    @staticmethod
    def network_for(info: ModelInfo) -> AceLora:
        return AceLora(AceModel.model_validate(info.settings))

    @staticmethod
    def open_base(config: AceConfig) -> ModelFolder:
        if (base := config.base) is None:
            raise UserError("there is no model to adapt. Name one with --set base=NAME, or --init.")
        if isinstance(base, str):
            folder = absolute(base)
            if (folder / "config.json").is_file() and not (folder / OPEN_CLIP_CONFIG).is_file():
                raise UserError(
                    f"{base} has no {OPEN_CLIP_CONFIG}. Give a medloom model to --init, "
                    "and one of transformers to ace-lora-small, as base.image or base.text."
                )
        try:
            return open_clip_base([base]) if isinstance(base, str) else paired_base(base)
        except DownloadFailed as error:
            flag = "base=FOLDER" if isinstance(base, str) else "base.image=FOLDER, or base.text"
            raise UserError(f"{error} That is --set {flag}.") from None

    @staticmethod
    def network_settings(init: ModelFolder) -> Tree:
        """`init` fixes the towers, and each part of the adapter that it has."""
        settings, keys = init.info.settings, ["backbone", "text_encoder", "projection"]
        keys += [part for part in ("lora", "hypergraph") if settings[part]["towers"] != "none"]
        no_base = {} if isinstance(init, Base) else {"base": None}
        return {key: settings[key] for key in keys} | {"images": {"channels": 3}} | no_base

    @staticmethod
    def default_settings(init: ModelFolder) -> Tree:
        settings = init.info.settings
        if not isinstance(init, Base):
            return {key: settings[key] for key in ("text", "published_faults")}
        images = {key: settings["images"][key] for key in ("size", "mean", "std")}
        return {"images": images, "text": {"length": settings["text"]["length"]}}

    @staticmethod
    def plan(config: AceConfig, data: TrainingData[CachedImage]) -> Tree:
        if config.batch_size < 2:
            raise UserError("a contrastive loss compares samples. Give --batch-size 2 or more.")
        planned = {"multi_label": data.classes.multi_label} if config.multi_label == "auto" else {}
        return ImageTraining.plan(config, data) | planned

    def _groups(self) -> Sequence[int]:
        cases = [image.checked.case for image in self.data.train]
        if self.config.label_guided and not self.is_guided:
            note("The table has no labels, so the loss is plain InfoNCE.")
        elif self.is_guided and (unlabelled := sum(case.class_labels is None for case in cases)):
            note(f"Unlabelled, and so a negative for all others: {counted(unlabelled, 'case')}.")
        groups = label_groups(cases) if self.is_guided else range(len(cases))
        if len(set(groups)) < 2:
            raise UserError(
                "every training case has the same labels, so no case has a negative, and nothing "
                "would be learnt. Add other labels, or --set label_guided=false."
            )
        return groups

    def first_network(self) -> tuple[nn.Module, str | None]:
        assert self.init is not None
        network = self.network_for(self.info)
        network.scale.requires_grad_(self.config.train_scale)
        return network, load_base(network, self.init)

    def prepare(self, hardware: Hardware, deadline: float | None) -> None:
        if not (views := self.config.cached_views):
            return
        with torch.random.fork_rng([]):
            network = hardware.place(self.first_network()[0]).eval()
        if self.config.freeze == "encoder":  # the cache must cover all blocks that training skips
            network.get_submodule("encoder").requires_grad_(False)
        views = self.plan_cache(network, views, self.budget(network, hardware, deadline), hardware)
        self.config = self.config.changed({"cached_views": views})

    def begin(self, network: nn.Module) -> None:
        assert isinstance(network, AceLora) and self.init is not None
        projection, cases = network.image_projection, self.data.train
        if not isinstance(projection, NewImageProjection) or self.init.info.steps:
            return
        model = self.as_model(network)

        def by_region(case: int) -> Tensor:
            images = model.preprocessor.as_batch([cases[case].preprocessed()], model.weight)
            states = network.image_states(images)
            return projection.by_region(states)[0].to("cpu", network.scale.dtype)

        chosen = evenly_spaced(len(cases), STANDARDISING_IMAGES)
        projection.standardise(torch.stack(ranks.distribute(partial(map, by_region), chosen)))

    @cached_property
    def _findings(self) -> Tensor:
        """Unit vectors, (cases, labels + 1). The last column marks a labelled case with none."""
        present = self.data.train_truth == 1
        labelled = [image.checked.case.class_labels is not None for image in self.data.train]
        multi_hot = np.column_stack([present, labelled & ~present.any(1)])
        return F.normalize(torch.from_numpy(multi_hot).float())

    def sample(self, case: int, rng: np.random.Generator) -> Batch:
        text, fraction = self.texts[case], self.config.sentence_share
        [ids] = self.tokenizer([sample_sentences(text, fraction, rng) if fraction < 1 else text])
        return super().sample(case, rng) | {
            "ids": torch.from_numpy(ids),
            "group": torch.tensor(self.groups[case]),
            "findings": self._findings[case],
        }

    def draw_sample(self, case: int, rng: np.random.Generator) -> Batch:
        return self.image_sample(self.data.train[case], views=1, rng=rng)

    def augment_samples(self, batch: Batch) -> Batch:
        images = batch["pixels"]
        if self.config.views != ViewSettings():
            [images] = self.random_views(batch)
        elif not images.is_floating_point():
            images = images.to(batch["draws"].dtype) / 255
        others = {key: batch[key] for key in batch.keys() - {"pixels", "draws", "aspect"}}
        return others | {"image": normalise_images(images, self.config.images)}

    def embed(self, network: nn.Module, batch: Batch) -> Batch:
        assert isinstance(network, AceLora)
        images = network(batch.get("image"), cached_features(batch))
        embeddings = {"image": images, "text": network.embed_texts(batch["ids"])}
        return embeddings | {key: batch[key] for key in ("group", "findings")}

    def losses(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        assert isinstance(network, AceLora)
        logits = network.scale * batch["image"] @ batch["text"].T
        if self.is_guided and (weight := self.config.shared_findings):
            return {"loss": shared_findings_loss(logits, batch["findings"], weight)}
        return {"loss": label_guided_loss(logits, batch["group"])}


def label_groups(cases: Sequence[Case]) -> list[int]:
    """Gives one index to cases that agree in every column. Blank and uncertain count as absent.

    An unlabelled case matches no other, and neither do cases from tables with different columns.
    """
    sources = {case.source.path: case.source for case in cases}
    columns = {path: frozenset(map(label_key, source.classes)) for path, source in sources.items()}

    def labels(case: Case) -> Hashable:
        return columns[case.source.path], frozenset(map(label_key, classes_of(case)))

    return group_indices(
        [row if case.class_labels is None else labels(case) for row, case in enumerate(cases)]
    )


def load_base(network: AceLora, base: ModelFolder) -> str:
    """Loads `base`, which must provide every frozen weight, and returns a summary."""
    weights, key = base.weights(), "encoder.pos_embed"
    if key in weights:
        grid = [network.side] * 2
        prefix = network.get_parameter(key).shape[1] - network.side**2
        if (patches := weights[key].shape[1] - prefix) == math.isqrt(patches) ** 2:
            # transformers does not antialias the position embeddings that were converted from it.
            weights[key] = resample_abs_pos_embed(weights[key], grid, None, prefix, antialias=False)
    optional = {name for name, weight in network.named_parameters() if weight.requires_grad}
    optional |= {"image_projection.mean", "image_projection.std"}
    keys = (network.state_dict().keys() - optional) | {*weights, "scale"}
    hint = "Copy the model again, or give another."
    return load_pretrained(network, weights, keys, base.path, hint)


TRAINING = AceTraining
