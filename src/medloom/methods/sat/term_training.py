"""What SAT and its knowledge pre-training share: their start, their terms and their crop."""

from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from medloom.core.errors import UserError, listing
from medloom.core.settings import Shape, Tree
from medloom.data.preprocessing.fingerprint import fit_patch_size
from medloom.data.preprocessing.resample_channels import ResampleChannels
from medloom.data.preprocessing.volume_cache import CachedVolume
from medloom.data.terms import check_terms
from medloom.data.text import Tokenizer
from medloom.data.training_data import TrainingData
from medloom.inference.settings import TermSettings
from medloom.io.files import UnusableFile, pretty_path
from medloom.io.model_folder import ModelFolder
from medloom.methods.base import Training
from medloom.methods.sat.base import open_text_encoder
from medloom.methods.sat.settings import SharedConfig, SharedModel
from medloom.methods.sat.vocabulary import Vocabulary
from medloom.networks.encoders.plain_unet import PlainUNetEncoder
from medloom.networks.weights import misfits

Config = TypeVar("Config", bound=SharedConfig)

TEXT_PARTS = ("text_encoder", "text_projection", "modalities")
IMAGE_PARTS = ("encoder", "token_projection")


def check_window(key: str, size: Shape, step: int) -> None:
    # Instance norm needs more than one voxel at the coarsest level.
    if any(np.mod(size, step)) or max(size) == step:
        raise UserError(
            f"{key} is {list(size)}, but this network needs multiples of {step}, "
            f"and one side of at least {2 * step}."
        )


class TermTraining(Training[Config, CachedVolume]):
    preprocessors, encoders = (ResampleChannels,), (PlainUNetEncoder,)
    init_hint = "Give a model of sat-knowledge, or of SAT."
    paper = (
        'Zhao et al., "Large-vocabulary segmentation for medical images with text prompts", npj '
        "Digital Medicine 8, 566, 2025, arXiv:2312.17183. The folder also holds its text "
        "encoder's weights, under that encoder's licence."
    )
    init: ModelFolder
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    ids: Tensor
    """The tokens of the vocabulary's texts."""

    def __init__(
        self, config: Config, data: TrainingData[CachedVolume], init: ModelFolder | None
    ) -> None:
        assert init is not None
        super().__init__(config, data, init)
        assert isinstance(config, SharedModel)
        self.base_digest, self.tokenizer_json = init.digest(), init.tokenizer()
        self.tokenizer = Tokenizer(self.tokenizer_json, config.text.length, pad_id=0)

        inherited = TermSettings.model_validate(init.info.settings.get("terms", {}))
        checked = [scan.checked for scan in (*data.train, *data.val)]
        check_terms(checked, config.terms.rename, inherited.rename)
        for own in checked:
            for name in {*own.stats.modalities} - {*config.modalities}:
                raise UnusableFile(
                    own.case.images[0],
                    f"has the modality {name}, which {config.recipe} does not know. Say which of "
                    f"{', '.join(config.modalities)} it is: --set data.modalities.{name}=NAME.",
                )
        self.vocabulary = Vocabulary(data.train, config.terms)
        self.vocabulary.check(data.train, inherited)
        self.ids = torch.from_numpy(self.tokenizer(self.vocabulary.texts))
        seen = {name for own in self.vocabulary.modalities.values() for name in own}
        self.info = self.info.model_copy(
            update={
                "modalities": tuple((name,) for name in sorted(seen)),
                "nesting": {},
                "labels": dict(enumerate(self.vocabulary.terms, start=1)),
                "label_modalities": dict(enumerate(self.vocabulary.modalities.values(), start=1)),
            }
        )

    @staticmethod
    def open_base(config: SharedConfig) -> ModelFolder:
        return open_text_encoder(config)

    @staticmethod
    def text_settings(init: ModelFolder) -> Tree:
        """Those that `init` fixes, whatever else it gives."""
        if init.info.is_base:
            return {"text_encoder": init.info.settings["text_encoder"]}
        kept = ("text_encoder", "width", "modalities")
        return {key: init.info.settings[key] for key in kept} | {"base": None}

    @staticmethod
    def default_settings(init: ModelFolder) -> Tree:
        return {} if init.info.is_base else {"terms": init.info.settings["terms"]}

    @staticmethod
    def plan_crop(config: Config, data: TrainingData[CachedVolume]) -> Tree:
        assert isinstance(config, SharedModel)
        step, crop = config.unet.step, config.crop
        if crop == "auto":
            shape = data.median_shape() if data.train else [config.crop_voxels ** (1 / 3)] * 3
            crop = fit_patch_size(shape, config.crop_voxels, (step, step, step))
            crop = (2 * step, step, step) if max(crop) == step else crop
        check_window("crop", crop, step)
        return {"crop": crop}

    def describe(self) -> dict[str, str]:
        texts = self.vocabulary.texts
        worded = (" / ".join(texts[place] for place in own) for own in self.vocabulary.wordings)
        return {"prompts": ", ".join(worded)} if texts else {}

    def inherited_parts(self, network: nn.Module) -> tuple[str, ...]:
        if self.init.info.is_base:
            return ("text_encoder",)
        if self.init.info.method == self.info.method:
            return tuple({key.partition(".")[0]: None for key in network.state_dict()})
        return TEXT_PARTS

    def first_network(self) -> tuple[nn.Module, str | None]:
        network = self.network_for(self.info)
        parts, state = self.inherited_parts(network), network.state_dict()

        def chosen(weights: dict[str, Tensor]) -> dict[str, Tensor]:
            return {key: own for key, own in weights.items() if key.partition(".")[0] in parts}

        given = chosen(self.init.weights())
        if faults := misfits(chosen(state), given):
            raise UserError(
                f"the weights of {pretty_path(self.init.path)} do not fit this network\n"
                f"{listing(faults)}\nGive the sizes that it was trained with, or another model."
            )
        network.load_state_dict(state | given)
        loaded, total = (sum(map(Tensor.numel, own.values())) for own in (given, state))
        count = sum(own.numel() for own in network.parameters() if own.requires_grad)
        return network, (
            f"Loaded {100 * loaded // total}% of all weights from {pretty_path(self.init.path)}: "
            f"{', '.join(parts)}. {count:,} train."
        )
