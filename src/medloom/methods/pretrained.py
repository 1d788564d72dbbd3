"""Another library's pretrained model that a run starts from, as if it were a model folder."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from medloom.core.errors import UserError
from medloom.core.settings import Tree
from medloom.io import hub
from medloom.io.model_folder import ModelFolder

WEIGHTS = ("model.safetensors", "pytorch_model.bin")
TOKENIZER_FILES = ("tokenizer.json", "vocab.txt")
_BESIDE_A_TOKENIZER = ("tokenizer_config.json", "special_tokens_map.json")


@dataclass(frozen=True)
class Base(ModelFolder):
    read_weights: Callable[[], dict[str, Tensor]]
    """Under medloom's keys. They are read when needed, so that a job stays small to send."""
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
    """That of the first source that has one, and its number for a pad."""
    from transformers import AutoTokenizer, BertConfig

    for source in sources:
        folder = hub.folder_of(source, [*TOKENIZER_FILES, *_BESIDE_A_TOKENIZER])
        if any((folder / name).is_file() for name in TOKENIZER_FILES):
            try:
                own: Any = AutoTokenizer.from_pretrained(
                    folder, config=BertConfig(), trust_remote_code=False
                )
            except Exception as error:  # `tokenizers` raises nothing narrower
                raise UserError(f"the tokenizer of {source} cannot be read: {error}") from None
            return own.backend_tokenizer.to_str(), own.pad_token_id or 0
    raise UserError(f"{sources[0]} has no {' or '.join(TOKENIZER_FILES)}. Give a whole model.")


def text_encoder_sizes(config: Tree) -> Tree:
    """From a `config.json` of transformers."""
    names = {
        "vocabulary": "vocab_size",
        "width": "hidden_size",
        "blocks": "num_hidden_layers",
        "heads": "num_attention_heads",
        "mlp_width": "intermediate_size",
        "positions": "max_position_embeddings",
        "token_types": "type_vocab_size",
        "norm_eps": "layer_norm_eps",
    }
    return {own: config[name] for own, name in names.items() if name in config}


def own_key(published: str, renames: Mapping[str, str]) -> str:
    """Empty for a tensor that has no use here."""
    for pattern, replacement in renames.items():
        published = re.sub(pattern, replacement, published, count=1)
    return published


def renamed(state: Mapping[str, Tensor], renames: Mapping[str, str]) -> dict[str, Tensor]:
    return {key: own.float() for name, own in state.items() if (key := own_key(name, renames))}
