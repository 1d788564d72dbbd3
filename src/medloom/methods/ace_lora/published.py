"""An adapter of github.com/icon-lab/ACE-LoRA with its base, as a medloom model."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from medloom.core.console import note
from medloom.core.errors import UserError, listing
from medloom.core.settings import Tree, check, flatten
from medloom.io.files import UnusableFile, absolute, pretty_path, read_json
from medloom.io.model_folder import ImportedModel, ModelFolder
from medloom.io.torch_files import read_torch_file
from medloom.methods.ace_lora.network import TEXT_LAYERS, AceLora
from medloom.methods.ace_lora.published_open_clip import open_clip_base
from medloom.methods.ace_lora.settings import BIOMEDCLIP, AceModel
from medloom.networks.encoders.timm import TIMM_ATTENTION_LAYERS
from medloom.networks.weights import misfits, rename_key

_TOWERS = {(True, True): "both", (True, False): "image", (False, True): "text"}
_RENAMES = {
    r"^img_(edge|node)_adapter": r"image_head.\1",
    r"^text_(edge|node)_adapter": r"text_head.\1",
    r"^logit_scale$": "scale",
}


POSITIONS = {
    "bottom": (0, 1, 2, 3),
    "mid": (4, 5, 6, 7),
    "up": (8, 9, 10, 11),
    "half-bottom": (0, 1, 2, 3, 4, 5),
    "half-up": (6, 7, 8, 9, 10, 11),
    "top3": (9, 10, 11),
}
"""The blocks of both towers that get LoRA, for each `--position` but `all`."""


def adapter_key(published: str, text_blocks: Sequence[int], image_blocks: Sequence[int]) -> str:
    """Renames a tensor. The file numbers the blocks with LoRA, the text tower's first."""
    match = re.fullmatch(r"layer_(\d+)\.(?:([qkv])_)?proj\.w_lora_([AB])", published)
    if not match:
        return rename_key(published, _RENAMES)
    index, part, matrix = int(match[1]), match[2] or "o", {"A": "down", "B": "up"}[match[3]]
    blocks = [(f"text_encoder.blocks.{n}", TEXT_LAYERS) for n in text_blocks]
    blocks += [(f"encoder.blocks.{n}", TIMM_ATTENTION_LAYERS) for n in image_blocks]
    block, layers = blocks[index]
    layer = next(name for name, parts in layers.items() if part in parts)
    return f"{block}.{layer}.updates.{part}.{matrix}"


def read_checkpoint(sources: Sequence[str]) -> ImportedModel:
    """Reads an adapter and its base, which is BiomedCLIP unless the other sources name one."""
    path, content = _find_adapter(sources)
    base = _open_base([name for name in sources if absolute(name) != path] or [BIOMEDCLIP])
    adapter = {key: torch.as_tensor(weight) for key, weight in flatten(content["weights"]).items()}
    adapter = _without_untrained_head(adapter)
    settings = check(AceModel, base.info.settings | _settings(content["metadata"], adapter, path))
    with torch.device("meta"):
        network = AceLora(settings)
    chosen = POSITIONS.get(content["metadata"].get("position"))
    text, image = (
        chosen or range(len(part.blocks)) for part in (network.text_encoder, network.vit)
    )

    layers = len({key.partition(".")[0] for key in adapter if key.startswith("layer_")})
    if layers == len(text) + len(image):
        base_weights = base.weights()
        weights = {"scale": base_weights["scale"]}  # an adapter with a fixed scale does not hold it
        weights |= {adapter_key(key, text, image): weight for key, weight in adapter.items()}
        trainable = {key: x for key, x in network.named_parameters() if x.requires_grad}
        problems = misfits(trainable, weights)
    else:
        problems = [
            f"the adapter has {layers} layers, but the base has {len(text)} text blocks and "
            f"{len(image)} image blocks at its position"
        ]
    if problems:
        raise UserError(
            f"the base {pretty_path(base.path)} does not fit the adapter {pretty_path(path)}\n"
            f"{listing(problems)}\nGive the base that the adapter was trained on."
        )
    note("An adapter records neither its base nor lora.alpha, which is taken as 1.")
    info = base.info.model_copy(
        update={"recipe": "ace-lora", "is_base": False, "settings": settings.tree()}
    )
    return ImportedModel(info, base_weights | weights, base.tokenizer())


def _find_adapter(sources: Sequence[str]) -> tuple[Path, Tree]:
    files = [path for path in map(absolute, sources) if path.is_file()]
    # Try the smallest file first, so that a base is not read needlessly.
    for path in sorted(files, key=lambda file: file.stat().st_size):
        if path.suffix not in (".json", ".txt", ".safetensors"):
            content = read_torch_file(path)
            if isinstance(content, dict) and {"weights", "metadata"} <= content.keys():
                return path, content
    raise UserError(
        f"no ACE-LoRA adapter is among {', '.join(sources)}. "
        "Give its file and its base, as in: medloom import ace-lora ACE_LoRA.pt BASE --out MODEL"
    )


def _open_base(sources: Sequence[str]) -> ModelFolder:
    config = absolute(sources[0]) / "config.json"
    if not (config.is_file() and "format_version" in read_json(config)):
        return open_clip_base(sources)
    model = ModelFolder.open(sources[0])
    if not model.info.is_base:
        raise UnusableFile(model.path, "is not a base. Give one from `medloom import open-clip`.")
    return model


def _without_untrained_head(adapter: dict[str, Tensor]) -> dict[str, Tensor]:
    """The published code saves both towers' heads, and does not record which of them it used."""

    def is_as_initialised(key: str) -> bool:
        weight, bias = adapter[key], adapter.get(key.removesuffix("weight") + "bias")
        fan_in, standard_error = weight.shape[-1], (2 * weight.numel()) ** -0.5
        has_initial_spread = abs(weight.std() / (2 / fan_in) ** 0.5 - 1) < 5 * standard_error
        # A few updates move some of the uniformly drawn biases out of their range.
        return bias is not None and bool(has_initial_spread and bias.abs().max() <= fan_in**-0.5)

    heads = {
        prefix: [key for key in adapter if key.startswith(prefix) and key.endswith(".weight")]
        for prefix in ("img_", "text_")
    }
    untrained = [prefix for prefix, keys in heads.items() if all(map(is_as_initialised, keys))]
    if len(untrained) != 1 or not all(heads.values()):
        return adapter
    tower = "image" if untrained == ["img_"] else "text"
    note(f"The {tower} tower's head still has its initial weights, so it is left out.")
    return {key: weight for key, weight in adapter.items() if not key.startswith(untrained[0])}


def _settings(metadata: Tree, adapter: dict[str, Tensor], path: Path) -> Tree:
    if (position := metadata.get("position", "all")) not in ("all", *POSITIONS):
        raise UnusableFile(
            path, f"has LoRA at the position {position!r}, and does not say which blocks those are."
        )
    image, text = (adapter.get(f"{side}_edge_adapter.down.weight") for side in ("img", "text"))
    heads = [weight for weight in (image, text) if weight is not None]
    return {
        "lora": {"rank": metadata.get("r"), "projections": metadata.get("params", list("qkv"))}
        | dict.fromkeys(("image_blocks", "text_blocks"), POSITIONS.get(position)),
        "hypergraph": {
            "towers": _TOWERS.get((image is not None, text is not None), "none"),
            "attended": metadata.get("topk", 5),
            "neighbours": metadata.get("k_nearest", metadata.get("topk", 5)),
        }
        | ({"width": len(heads[0])} if heads else {}),
        "published_faults": True,
    }
