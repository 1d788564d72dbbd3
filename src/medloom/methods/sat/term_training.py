"""What SAT and its knowledge pre-training share: initialisation, vocabulary and patch size."""

from collections import Counter
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from medloom.core.errors import counted
from medloom.core.settings import Tree
from medloom.data.preprocessing.resample_channels import ResampleChannels
from medloom.data.preprocessing.volumes import CachedVolume
from medloom.data.terms import check_terms
from medloom.data.text import Tokenizer
from medloom.data.training_data import TrainingData
from medloom.inference.settings import TermSettings
from medloom.io.files import UnusableFile
from medloom.io.model_folder import ModelFolder
from medloom.methods.base import Training
from medloom.methods.planning.patch_size import check_patch_size
from medloom.methods.sat.patch_groups import patch_size_multiple, planned_patch_size
from medloom.methods.sat.settings import SharedConfig, SharedModel, TextSettings
from medloom.methods.sat.text_encoder import open_text_encoder
from medloom.methods.sat.vocabulary import Vocabulary
from medloom.networks.encoders.plain_unet import PlainUNetEncoder
from medloom.networks.weights import load_pretrained

Config = TypeVar("Config", bound=SharedConfig)

TEXT_PARTS = ("text_encoder", "text_projection", "modalities")
IMAGE_PARTS = ("encoder", "token_projection")


class TermTraining(Training[Config, CachedVolume]):
    preprocessors, encoders = (ResampleChannels,), (PlainUNetEncoder,)
    open_base = staticmethod(open_text_encoder)
    init_hint = "Give a model of sat-knowledge, or of SAT."
    paper = (
        'Zhao et al., "Large-vocabulary segmentation for medical images with text prompts", npj '
        "Digital Medicine 8, 566, 2025, arXiv:2312.17183. The folder also holds its text "
        "encoder's weights, under that encoder's licence."
    )
    init: ModelFolder

    def __init__(
        self, config: Config, data: TrainingData[CachedVolume], init: ModelFolder | None
    ) -> None:
        assert init is not None
        super().__init__(config, data, init)
        assert isinstance(config, SharedModel)
        self.base_digest, self.tokenizer_json = init.digest(), init.tokenizer()
        self.tokenizer: Tokenizer = Tokenizer(self.tokenizer_json, config.text.length, pad_id=0)

        inherited = TermSettings.model_validate(init.info.settings.get("terms", {}))
        checked = [scan.checked for scan in (*data.train, *data.val)]
        check_terms(checked, config.terms.rename, inherited.rename)
        for scan in checked:
            for name in {*scan.stats.modalities} - {*config.modalities}:
                raise UnusableFile(
                    scan.case.images[0],
                    f"has the modality {name}, which {config.recipe} does not know. Say which of "
                    f"{', '.join(config.modalities)} it is: --set data.modalities.{name}=NAME.",
                )
        self.vocabulary: Vocabulary = Vocabulary(data.train, config.terms)
        self.vocabulary.check(data.train, inherited)
        self.ids: Tensor = torch.from_numpy(self.tokenizer(self.vocabulary.texts))
        """The token IDs of the vocabulary's texts."""
        seen = {name for names in self.vocabulary.modalities.values() for name in names}
        self.info = self.info.model_copy(
            update={
                "modalities": tuple((name,) for name in sorted(seen)),
                "nesting": {},
                "labels": dict(enumerate(self.vocabulary.terms, start=1)),
                "label_modalities": dict(enumerate(self.vocabulary.modalities.values(), start=1)),
            }
        )

    @staticmethod
    def text_settings(init: ModelFolder) -> Tree:
        """Returns the text settings that `init` fixes, whichever other weights it provides."""
        if init.info.is_base:
            return {"text_encoder": init.info.settings["text_encoder"]}
        kept = ("text_encoder", "width", "modalities")
        text = TextSettings.model_validate(init.info.settings.get("text", {}))
        reading = {"text": text.model_dump(include={"pooling", "projection"}), "base": None}
        return {key: init.info.settings[key] for key in kept} | reading

    @staticmethod
    def default_settings(init: ModelFolder) -> Tree:
        return {} if init.info.is_base else {"terms": init.info.settings["terms"]}

    @staticmethod
    def plan_patch_size(config: Config, data: TrainingData[CachedVolume]) -> Tree:
        assert isinstance(config, SharedModel)
        if (patch_size := config.crop) == "auto":
            shape = data.median_shape() if data.train else [config.crop_voxels ** (1 / 3)] * 3
            patch_size = planned_patch_size(shape, config.crop_voxels, config)
        check_patch_size("crop", patch_size, patch_size_multiple(patch_size, config.unet))
        return {"crop": patch_size}

    def describe(self) -> dict[str, str]:
        texts = self.vocabulary.texts
        prompts = (
            " / ".join(texts[index] for index in indices) for indices in self.vocabulary.wordings
        )
        return {"prompts": ", ".join(prompts)} if texts else {}

    def inherited_parts(self, network: nn.Module) -> tuple[str, ...]:
        if self.init.info.is_base:
            return ("text_encoder",)
        if self.init.info.method == self.info.method:
            return tuple({key.partition(".")[0]: None for key in network.state_dict()})
        return TEXT_PARTS

    def unfitting_tensors(self, network: nn.Module, weights: Mapping[str, Tensor]) -> set[str]:
        """Returns the tensors that need not be loaded. Any other mismatch is an error."""
        return set()

    def first_network(self) -> tuple[nn.Module, str | None]:
        network, weights = self.network_for(self.info), self.init.weights()
        parts = self.inherited_parts(network)
        keys = {key for key in (*network.state_dict(), *weights) if key.partition(".")[0] in parts}
        keys -= (unfitting := self.unfitting_tensors(network, weights))
        weights = {key: weight for key, weight in weights.items() if key in keys}
        hint = "Give the sizes that it was trained with, or another model."
        summary = load_pretrained(network, weights, keys, self.init.path, hint)
        summary += f" Inherited: {', '.join(parts)}."
        if counts := Counter(key.partition(".")[0] for key in sorted(unfitting)):
            by_part = (f"{counted(count, 'tensor')} of {part}" for part, count in counts.items())
            summary += f" Not loaded, since the sizes differ: {', '.join(by_part)}."
        return network, summary
