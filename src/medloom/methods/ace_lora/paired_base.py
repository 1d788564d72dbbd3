"""A ViT and a BERT of transformers, trained apart, as the two towers of one base."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from medloom.core.errors import UserError
from medloom.core.settings import Tree, check
from medloom.data.preprocessing.resize import Resize
from medloom.io import hub
from medloom.io.files import absolute, read_json
from medloom.io.model_folder import COLOUR, ModelInfo
from medloom.io.torch_files import read_state_dict
from medloom.methods.ace_lora import keys
from medloom.methods.ace_lora.settings import AceModel, PairedBase
from medloom.networks.encoders.timm import TimmEncoder
from medloom.networks.pretrained import WEIGHTS, Base, read_tokenizer, text_encoder_sizes
from medloom.networks.weights import renamed
from medloom.tasks.zero_shot.task import ZeroShot

TIMM_NAMES = {"dinov2": "vit_small_patch14_dinov2", "vit": "vit_base_patch16_224"}
"""timm's model of the same build as each of transformers' kinds; its sizes are then set."""


def paired_base(pair: PairedBase) -> Base:
    image, text = (read_json(hub.fetch(own, ["config.json"])) for own in (pair.image, pair.text))
    backbone, bert = _backbone(image, pair), bert_settings(text, pair.text)
    colours = read_json(hub.fetch(pair.image, ["preprocessor_config.json"]))
    tokenizer, pad_id = read_tokenizer([pair.text])
    settings = {
        "backbone": backbone,
        "images": {"channels": 3, "mean": colours["image_mean"], "std": colours["image_std"]},
        "text_encoder": bert | {"pad_id": pad_id},
        "projection": pair.projection.tree(),
        "text": {"length": min(256, bert.get("positions", 256))},
    }
    files = hub.fetch(pair.image, WEIGHTS), hub.fetch(pair.text, WEIGHTS)
    read = partial(_read_weights, *files, backbone["options"]["depth"], pair.scale)
    return Base(
        Path(f"{pair.image} and {pair.text}"),
        base_info(settings, "pair", [pair.image, pair.text]),
        read,
        tokenizer,
    )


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
    vit = keys.with_fused_attention(renamed(read_state_dict(image), keys.VIT))
    kept = {
        key: weight
        for key, weight in vit.items()
        if not (block := re.match(r"encoder\.blocks\.(\d+)", key)) or int(block[1]) < depth
    }
    return kept | renamed(read_state_dict(text), keys.BERT) | {"scale": torch.tensor(float(scale))}


def base_info(settings: Tree, recipe: str, sources: Sequence[str]) -> ModelInfo:
    """Of towers with no adapter yet."""
    named = [source for source in sources if not absolute(source).exists()]  # a path is private
    bare = settings | {"lora": {"towers": "none"}, "hypergraph": {"towers": "none"}}
    return ModelInfo(
        method="ace_lora",
        recipe=recipe,
        task=ZeroShot.name,
        encoder=TimmEncoder.name,
        preprocessor=Resize.name,
        is_base=True,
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
