"""The base models that a method adapts, and the text encoders and tokenizers in them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from medloom.core.errors import UserError
from medloom.core.settings import Tree
from medloom.io import hub
from medloom.io.model_folder import ModelFolder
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
