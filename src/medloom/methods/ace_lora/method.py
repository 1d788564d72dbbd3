"""Draw each image towards its own report, and away from those of other cases."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.core import ranks
from medloom.core.console import note
from medloom.core.errors import UserError, counted
from medloom.core.settings import Tree, resolved
from medloom.data.preprocessing.images import CachedImage
from medloom.data.preprocessing.resize import Resize, normalise_images
from medloom.data.settings import ViewSettings
from medloom.data.text import Tokenizer, sample_sentences
from medloom.data.training_data import TrainingData
from medloom.engine.batches import evenly_spaced
from medloom.engine.method import Batch, ContrastiveObjective
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.methods.ace_lora import base
from medloom.methods.ace_lora.loss import label_groups, label_guided_loss, shared_findings_loss
from medloom.methods.ace_lora.network import AceLora
from medloom.methods.ace_lora.projection import NewImageProjection
from medloom.methods.ace_lora.settings import AceConfig, AceModel
from medloom.methods.base import Training
from medloom.methods.image_samples import (
    VIEW_HOST_KEYS,
    describe_views,
    image_sample,
    plan_views,
    random_views,
)
from medloom.networks.encoders.timm import TimmEncoder
from medloom.tasks.prompts import Prompt
from medloom.tasks.zero_shot.model import report_text
from medloom.tasks.zero_shot.task import ZeroShot

STANDARDISING_IMAGES = 128


class AceTraining(Training[AceConfig, CachedImage], ContrastiveObjective):
    task, preprocessors, encoders = ZeroShot, (Resize,), (TimmEncoder,)
    init_needs = ("text_encoder", "projection")
    init_hint = "It needs a text tower: give a model of ace-lora or of `medloom import open-clip`."
    on_host = (*VIEW_HOST_KEYS, "ids")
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
            [report_text(own.checked.case.report or "", text) for own in part]
            for part in (data.train, data.val)
        )
        self.tokenizer.warn_of_truncation([*self.texts, *held_out], "reports")
        if not all(Prompt(name).is_in_words for name in data.classes.names):
            note(
                "The labels are not words, so the run does not score them. `evaluate --prompt` can."
            )
        self.is_guided = config.label_guided and bool(data.classes.names)
        self.groups = self._groups()

    @staticmethod
    def network_for(info: ModelInfo) -> AceLora:
        return AceLora(AceModel.model_validate(info.settings))

    @staticmethod
    def open_base(config: AceConfig) -> ModelFolder:
        return base.open_base(config)

    @staticmethod
    def network_settings(init: ModelFolder) -> Tree:
        return base.network_settings(init)

    @staticmethod
    def default_settings(init: ModelFolder) -> Tree:
        return base.default_settings(init)

    @staticmethod
    def plan(config: AceConfig, data: TrainingData[CachedImage]) -> Tree:
        if config.batch_size < 2:
            raise UserError("a contrastive loss compares samples. Give --batch-size 2 or more.")
        follows = {"multi_label": data.classes.multi_label} if config.multi_label == "auto" else {}
        return plan_views(config, data.train) | follows

    def describe(self) -> dict[str, str]:
        return describe_views(self.config.views)

    def _groups(self) -> Sequence[int]:
        cases = [own.checked.case for own in self.data.train]
        if self.config.label_guided and not self.is_guided:
            note("The table has no labels, so the loss is plain InfoNCE.")
        elif self.is_guided and (lacking := sum(case.class_labels is None for case in cases)):
            note(f"Unlabelled, and so a negative of every other: {counted(lacking, 'case')}.")
        groups = label_groups(cases) if self.is_guided else range(len(cases))
        if len(set(groups)) < 2:
            raise UserError(
                "every training case has the same labels, so no case has a negative, and nothing "
                "would be learnt. Give more varied cases, or --set label_guided=false."
            )
        return groups

    def first_network(self) -> tuple[nn.Module, str | None]:
        assert self.init is not None
        network = self.network_for(self.info)
        return network, base.load_base(network, self.init)

    def begin(self, network: nn.Module) -> None:
        assert isinstance(network, AceLora) and self.init is not None
        projection, cases = network.image_projection, self.data.train
        if not isinstance(projection, NewImageProjection) or self.init.info.steps:
            return
        model = self.as_model(network)

        def by_region(case: int) -> Tensor:
            states = network.encoder.forward_features(
                model.preprocessor.as_batch([cases[case].preprocessed()], model.weight)
            )
            return projection.by_region(states)[0].to("cpu", network.scale.dtype)

        chosen = evenly_spaced(len(cases), STANDARDISING_IMAGES)
        projection.standardise(torch.stack(ranks.distribute(partial(map, by_region), chosen)))

    @cached_property
    def _findings(self) -> Tensor:
        """(cases, findings + 1), of length 1; the last marks a labelled case that has none."""
        present = self.data.train_truth == 1
        labelled = np.array([own.checked.case.class_labels is not None for own in self.data.train])
        marks = np.column_stack([present, labelled & ~present.any(1)])
        return F.normalize(torch.from_numpy(marks).float())

    def sample(self, case: int, rng: np.random.Generator) -> Batch:
        text, share = self.texts[case], self.config.sentence_share
        [ids] = self.tokenizer([sample_sentences(text, share, rng) if share < 1 else text])
        return image_sample(self.data.train[case], views=1, rng=rng) | {
            "ids": torch.from_numpy(ids),
            "group": torch.tensor(self.groups[case]),
            "findings": self._findings[case],
        }

    def augment(self, batch: Batch) -> Batch:
        images = batch["pixels"]
        if self.config.views != ViewSettings():
            [images] = random_views(batch, self.config)
        elif not images.is_floating_point():
            images = images.to(batch["draws"].dtype) / 255
        return batch | {"image": normalise_images(images, self.config.images)}

    def embed(self, network: nn.Module, batch: Batch) -> Batch:
        assert isinstance(network, AceLora)
        labels = {key: batch[key] for key in ("group", "findings")}
        return {
            "image": network(batch["image"]),
            "text": network.embed_texts(batch["ids"]),
        } | labels

    def losses(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        assert isinstance(network, AceLora)
        logits = network.scale * batch["image"] @ batch["text"].T
        if self.is_guided and (weight := self.config.shared_findings):
            return {"loss": shared_findings_loss(logits, batch["findings"], weight)}
        return {"loss": label_guided_loss(logits, batch["group"])}


TRAINING = AceTraining
