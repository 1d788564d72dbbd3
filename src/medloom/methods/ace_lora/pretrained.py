"""The pretrained model that a run adapts, as if it were a model folder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from medloom.core.errors import UserError
from medloom.core.settings import Tree, check
from medloom.io import hub
from medloom.io.files import absolute
from medloom.io.model_folder import COLOUR, ModelFolder, ModelInfo
from medloom.methods.ace_lora.settings import AceModel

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


def base_info(settings: Tree, recipe: str, sources: Sequence[str]) -> ModelInfo:
    """Of towers with no adapter yet."""
    named = [source for source in sources if not absolute(source).exists()]  # a path is private
    bare = settings | {"lora": {"towers": "none"}, "hypergraph": {"towers": "none"}}
    return ModelInfo(
        method="ace_lora",
        recipe=recipe,
        task="reports",
        modalities=(COLOUR,),
        bases=tuple(named),
        settings=check(AceModel, bare | {"multi_label": False}).tree(),
    )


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


def bert_settings(config: Tree, where: str | Path) -> Tree:
    """From a `config.json` of transformers."""
    kind = config.get("model_type", "bert"), config.get("hidden_act", "gelu")
    if kind != ("bert", "gelu") or config.get("position_embedding_type", "absolute") != "absolute":
        raise UserError(
            f"{where} is a {kind[0]} with {kind[1]}. The text tower must be a plain BERT."
        )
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
