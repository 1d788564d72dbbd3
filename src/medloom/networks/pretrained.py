"""Other libraries' pretrained models, presented as model folders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from medloom.core.errors import UserError
from medloom.core.settings import Tree
from medloom.data.preprocessing.resize import Resize
from medloom.io import hub
from medloom.io.files import PathLike
from medloom.io.model_folder import COLOUR, GREY, TIMM, ModelFolder, ModelInfo
from medloom.networks.encoders.timm import TimmEncoder, timm_config
from medloom.networks.settings import TRANSFORMERS_NAMES

WEIGHTS = ("model.safetensors", "pytorch_model.bin")
TOKENIZER_FILES = ("tokenizer.json", "vocab.txt")
_TOKENIZER_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json")
TEXT_ENCODER_RENAMES = {
    r"^(bert|mpnet)\.": "",
    r"^(pooler|cls|lm_head)\..*|^embeddings\.(position|token_type)_ids$": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
}
"""Drops the heads of a checkpoint of transformers, and updates its legacy names."""


@dataclass(frozen=True)
class Base(ModelFolder):
    """The pretrained model that the `base` setting names."""

    read_weights: Callable[[], dict[str, Tensor]]
    """Returns the weights under medloom's keys. Reading them lazily keeps a pickled job small."""
    tokenizer_json: str

    def weights(self) -> dict[str, Tensor]:
        return self.read_weights()

    def tokenizer(self) -> str:
        return self.tokenizer_json

    def digest(self) -> str:
        return self._digest

    @cached_property
    def _digest(self) -> str:
        return super().digest()


def read_tokenizer(sources: Sequence[str]) -> tuple[str, int]:
    """Returns the tokenizer, as JSON, and the padding ID of the first source that has one."""
    from transformers import AutoTokenizer, BertConfig

    for source in sources:
        folder = hub.folder_of(source, [*TOKENIZER_FILES, *_TOKENIZER_CONFIGS])
        if any((folder / name).is_file() for name in TOKENIZER_FILES):
            try:
                tokenizer: Any = AutoTokenizer.from_pretrained(
                    folder, config=BertConfig(), trust_remote_code=False
                )
            except Exception as error:  # `tokenizers` raises nothing narrower
                raise UserError(f"the tokenizer of {source} cannot be read: {error}") from None
            return tokenizer.backend_tokenizer.to_str(), tokenizer.pad_token_id or 0
    raise UserError(f"{sources[0]} has no {' or '.join(TOKENIZER_FILES)}. Give a complete model.")


def text_encoder_sizes(config: Tree) -> Tree | None:
    """Returns the sizes in transformers' `config.json`, or None for an unsupported variant."""
    is_absolute = config.get("position_embedding_type", "absolute") == "absolute"
    if config.get("hidden_act", "gelu") != "gelu" or not is_absolute:
        return None
    return {key: config[name] for key, name in TRANSFORMERS_NAMES.items() if name in config}


@dataclass(frozen=True)
class TimmModel(ModelFolder):
    """The pretrained encoder that `timm:NAME` names."""

    @classmethod
    def named(cls, name: str) -> "TimmModel":
        import timm

        config = timm_config(name)
        if not config.has_weights:
            others = timm.list_pretrained(f"{config.architecture}.*")
            raise UserError(
                f"timm has no pretrained weights for {name}. "
                + (f"Try {TIMM}{others[0]}." if others else f"Use --set backbone.name={name}.")
            )
        channels, size, _ = config.input_size
        images = {"size": size, "channels": channels, "white": 255}
        info = ModelInfo(
            method=None,
            recipe="timm",
            task="encoder",
            encoder=TimmEncoder.name,
            preprocessor=Resize.name,
            is_base=True,
            modalities=(GREY if channels == 1 else COLOUR,),
            bases=(config.hf_hub_id,) if config.hf_hub_id else (),
            settings={
                # The name includes the tag, because timm's default weights may change.
                "backbone": {"name": ".".join(filter(None, (config.architecture, config.tag)))},
                "images": images | {"mean": list(config.mean), "std": list(config.std)},
            },
        )
        return cls(Path(TIMM + name), info)

    def weights(self) -> dict[str, Tensor]:
        return dict(self._downloaded)

    @cached_property
    def _downloaded(self) -> dict[str, Tensor]:
        import timm

        name = self.info.settings["backbone"]["name"]
        try:
            with torch.random.fork_rng([]):
                backbone = timm.create_model(name, pretrained=True, num_classes=0)
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"the weights of {self.path} cannot be fetched from the Hugging Face Hub: "
                f"{str(error).strip().splitlines()[0]}\nCheck the name and the connection. On an "
                "offline machine, download them elsewhere and copy the HF_HOME folder."
            ) from None
        return {f"encoder.{key}": weight for key, weight in backbone.state_dict().items()}


def open_model_folder(model: PathLike) -> ModelFolder:
    """Opens a MODEL argument: a model folder, a run folder, `hf:OWNER/NAME` or `timm:NAME`."""
    if str(model).startswith(TIMM):
        return TimmModel.named(str(model).removeprefix(TIMM))
    return ModelFolder.open(model)
