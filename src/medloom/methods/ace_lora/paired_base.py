"""Pairs a separately pretrained ViT and BERT as the two towers of one base."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from medloom.core.errors import UserError
from medloom.core.settings import Tree, check
from medloom.io import hub
from medloom.io.files import absolute, read_json
from medloom.io.model_folder import COLOUR, HUB, ModelFolder, ModelInfo, is_name
from medloom.io.torch_files import read_state_dict
from medloom.methods.ace_lora.network import vision_transformer
from medloom.methods.ace_lora.settings import AceModel, PairedBase
from medloom.methods.base import imported_info, load_network
from medloom.networks.encoders.families import IMAGE_ENCODERS
from medloom.networks.library_models import open_model_folder
from medloom.networks.pretrained import (
    TEXT_ENCODER_RENAMES,
    WEIGHTS,
    Base,
    read_tokenizer,
    text_encoder_sizes,
)
from medloom.networks.settings import BackboneSettings
from medloom.networks.weights import renamed

TIMM_NAMES = {"dinov2": "vit_small_patch14_dinov2", "vit": "vit_base_patch16_224"}
"""The timm architecture for each model type of transformers. Its sizes are then overridden."""

Tower = tuple[Tree, Callable[[], dict[str, Tensor]]]
"""The settings of a backbone, and the function that reads its weights."""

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
    is_bare_name = not (is_name(pair.image) or absolute(pair.image).is_dir())
    image = open_model_folder(HUB * is_bare_name + pair.image)
    if image.info.encoder not in IMAGE_ENCODERS:
        raise UserError(f"{pair.image} has no 2D encoder. Give a vision transformer as base.image.")
    bert = bert_settings(read_json(hub.fetch(pair.text, ["config.json"])), pair.text)
    backbone, read_image = _converted_to_timm(image, pair) or _unconverted(image, pair)
    tokenizer, pad_id = read_tokenizer([pair.text])
    images = {key: image.info.settings["images"][key] for key in ("mean", "std")}
    settings = {
        "backbone": backbone,
        "images": images | {"channels": 3},
        "text_encoder": bert | {"pad_id": pad_id},
        "projection": pair.projection.tree(),
        "text": {"length": min(256, bert.get("positions", 256))},
    }
    read = partial(_read_weights, read_image, hub.fetch(pair.text, WEIGHTS), pair.scale)
    info = base_info(settings, "pair", [*image.info.bases, pair.text])
    return Base(Path(f"{pair.image} and {pair.text}"), info, read, tokenizer)


def _unconverted(image: ModelFolder, pair: PairedBase) -> Tower:
    backbone = check(BackboneSettings, image.info.settings["backbone"])
    size = image.info.settings["images"]["size"]
    with torch.device("meta"):
        depth = len(vision_transformer(backbone, size)[1].blocks)
        if (pair.image_blocks or depth) < depth:
            backbone = IMAGE_ENCODERS[backbone.library].truncated(backbone, pair.image_blocks or 0)
        keys = [*vision_transformer(backbone, size)[0].state_dict(prefix="encoder.")]
    return backbone.tree(), partial(_read_keys, image, keys)


def _read_keys(image: ModelFolder, keys: Sequence[str]) -> dict[str, Tensor]:
    weights = load_network(image).state_dict()
    return {key: weights[key] for key in keys}


def _converted_to_timm(image: ModelFolder, pair: PairedBase) -> Tower | None:
    """Converts a plain DINOv2 or ViT of transformers, because open_clip's layout needs timm's."""
    backbone = check(BackboneSettings, image.info.settings["backbone"])
    kind, config = backbone.name, json.loads(backbone.arguments or "{}")
    if image.info.method or kind not in TIMM_NAMES or config.get("use_swiglu_ffn"):
        return None
    file = hub.find(pair.image.removeprefix(HUB), WEIGHTS)
    if not file or config["hidden_act"] != "gelu" or not config["qkv_bias"]:
        return None
    width, depth = config["hidden_size"], config["num_hidden_layers"]
    options = {
        "patch_size": config["patch_size"],
        "embed_dim": width,
        "depth": min(depth, pair.image_blocks or depth),
        "num_heads": config["num_attention_heads"],
        "mlp_ratio": config.get("mlp_ratio") or config["intermediate_size"] / width,
        "global_pool": "avg",  # for `classify` and `compare`, which take this tower alone
    }
    read = partial(_read_converted, file, options["depth"])
    return {"name": TIMM_NAMES[kind], "options": options}, read


def _read_converted(file: Path, depth: int) -> dict[str, Tensor]:
    vit = renamed(read_state_dict(file), VIT_RENAMES)
    for key in [key for key in vit if ".attn.query." in key]:  # timm fuses q, k and v
        parts = (key.replace("query", part) for part in ("query", "key", "value"))
        vit[key.replace("query", "qkv")] = torch.cat([vit.pop(part) for part in parts])
    return {
        key: weight
        for key, weight in vit.items()
        if not (block := re.match(r"encoder\.blocks\.(\d+)", key)) or int(block[1]) < depth
    }


def _read_weights(
    read_image: Callable[[], dict[str, Tensor]], text: Path, scale: float
) -> dict[str, Tensor]:
    bert = renamed(read_state_dict(text), BERT_RENAMES)
    return read_image() | bert | {"scale": torch.tensor(float(scale))}


def base_info(settings: Tree, recipe: str, sources: Sequence[str]) -> ModelInfo:
    """Describes a base: two towers that have no adapter yet."""
    hub_names = [name for name in sources if not absolute(name).exists()]  # paths are private
    bare = settings | {"lora": {"towers": "none"}, "hypergraph": {"towers": "none"}}
    return imported_info(
        "ace_lora",
        encoder=settings["backbone"].get("library", "timm"),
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
