"""Pairs a separately pretrained ViT and BERT of transformers as the two towers of one base."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from medloom.core.errors import UserError
from medloom.core.settings import Tree, check
from medloom.io import hub
from medloom.io.files import absolute, read_json
from medloom.io.model_folder import COLOUR, ModelInfo
from medloom.io.torch_files import read_state_dict
from medloom.methods.ace_lora.settings import AceModel, PairedBase
from medloom.methods.base import imported_info
from medloom.networks.pretrained import (
    TEXT_ENCODER_RENAMES,
    WEIGHTS,
    Base,
    read_tokenizer,
    text_encoder_sizes,
)
from medloom.networks.weights import renamed

TIMM_NAMES = {"dinov2": "vit_small_patch14_dinov2", "vit": "vit_base_patch16_224"}
"""The timm architecture for each model type of transformers. Its sizes are then overridden."""


BERT_RENAMES = TEXT_ENCODER_RENAMES | {
    r"^encoder\.layer\.": "text_encoder.blocks.",
    r"^embeddings\.": "text_encoder.embeddings.",
}
VIT_RENAMES = {
    r"^(vit|dinov2)\.": "",
    r"^(pooler|classifier)\..*|^embeddings\.mask_token$": "",
    r"^encoder\.layer\.": "encoder.blocks.",
    r"^embeddings\.cls_token": "encoder.cls_token",
    r"^embeddings\.position_embeddings": "encoder.pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "encoder.patch_embed.proj",
    r"^layernorm": "encoder.norm",
    r"attention\.attention": "attn",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}


def paired_base(pair: PairedBase) -> Base:
    image, text = (read_json(hub.fetch(name, ["config.json"])) for name in (pair.image, pair.text))
    backbone, bert = _backbone(image, pair), bert_settings(text, pair.text)
    processor = read_json(hub.fetch(pair.image, ["preprocessor_config.json"]))
    tokenizer, pad_id = read_tokenizer([pair.text])
    settings = {
        "backbone": backbone,
        "images": {"channels": 3, "mean": processor["image_mean"], "std": processor["image_std"]},
        "text_encoder": bert | {"pad_id": pad_id},
        "projection": pair.projection.tree(),
        "text": {"length": min(256, bert.get("positions", 256))},
    }
    files = hub.fetch(pair.image, WEIGHTS), hub.fetch(pair.text, WEIGHTS)
    read = partial(_read_weights, *files, backbone["options"]["depth"], pair.scale)
    info = base_info(settings, "pair", [pair.image, pair.text])
    return Base(Path(f"{pair.image} and {pair.text}"), info, read, tokenizer)


def _backbone(config: Tree, pair: PairedBase) -> Tree:
    kind = config.get("model_type")
    if kind not in TIMM_NAMES or config.get("use_swiglu_ffn"):
        raise UserError(
            f"{pair.image} is a {kind}. The image tower must be a plain DINOv2 or ViT of "
            "transformers: the hypergraph head needs a class token."
        )
    width, depth = config["hidden_size"], config["num_hidden_layers"]
    options = {
        "patch_size": config["patch_size"],
        "embed_dim": width,
        "depth": min(depth, pair.image_blocks or depth),
        "num_heads": config["num_attention_heads"],
        "mlp_ratio": config.get("mlp_ratio") or config["intermediate_size"] / width,
        "global_pool": "avg",  # for `classify` and `compare`, which take this tower alone
    }
    return {"name": TIMM_NAMES[kind], "options": options}


def _read_weights(image: Path, text: Path, depth: int, scale: float) -> dict[str, Tensor]:
    vit = renamed(read_state_dict(image), VIT_RENAMES)
    for key in [key for key in vit if ".attn.query." in key]:  # timm fuses q, k and v
        parts = (key.replace("query", part) for part in ("query", "key", "value"))
        vit[key.replace("query", "qkv")] = torch.cat([vit.pop(part) for part in parts])
    kept = {
        key: weight
        for key, weight in vit.items()
        if not (block := re.match(r"encoder\.blocks\.(\d+)", key)) or int(block[1]) < depth
    }
    bert = renamed(read_state_dict(text), BERT_RENAMES)
    return kept | bert | {"scale": torch.tensor(float(scale))}


def base_info(settings: Tree, recipe: str, sources: Sequence[str]) -> ModelInfo:
    """Describes a base: two towers that have no adapter yet."""
    hub_names = [name for name in sources if not absolute(name).exists()]  # paths are private
    bare = settings | {"lora": {"towers": "none"}, "hypergraph": {"towers": "none"}}
    return imported_info(
        "ace_lora",
        recipe=recipe,
        is_base=True,
        modalities=(COLOUR,),
        bases=tuple(hub_names),
        settings=check(AceModel, bare | {"multi_label": False}).tree(),
    )


def bert_settings(config: Tree, source: str) -> Tree:
    kind, sizes = config.get("model_type", "bert"), text_encoder_sizes(config)
    if kind != "bert" or sizes is None:
        raise UserError(
            f"{source} is a {kind} with {config.get('hidden_act', 'gelu')}. "
            "The text tower must be a plain BERT."
        )
    return sizes
