"""The description of the pretrained model that a run adapts."""

from collections.abc import Sequence
from pathlib import Path

from medloom.core.errors import UserError
from medloom.core.settings import Tree, check
from medloom.io.files import absolute
from medloom.io.model_folder import COLOUR, ModelInfo
from medloom.methods.ace_lora.settings import AceModel
from medloom.methods.pretrained import text_encoder_sizes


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


def bert_settings(config: Tree, where: str | Path) -> Tree:
    """From a `config.json` of transformers."""
    kind = config.get("model_type", "bert"), config.get("hidden_act", "gelu")
    if kind != ("bert", "gelu") or config.get("position_embedding_type", "absolute") != "absolute":
        raise UserError(
            f"{where} is a {kind[0]} with {kind[1]}. The text tower must be a plain BERT."
        )
    return text_encoder_sizes(config)
