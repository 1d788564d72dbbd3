"""An adapter of github.com/icon-lab/ACE-LoRA with its base, as a medloom model."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from medloom.core.console import note
from medloom.core.errors import UserError, listing
from medloom.core.settings import Tree, check, flatten, resolved
from medloom.io.files import UnusableFile, absolute, pretty_path, read_json
from medloom.io.model_folder import ImportedModel, ModelFolder
from medloom.io.torch_files import read_torch_file
from medloom.methods.ace_lora.keys import adapter_key
from medloom.methods.ace_lora.network import AceLora
from medloom.methods.ace_lora.published_open_clip import open_clip_base
from medloom.methods.ace_lora.settings import BIOMEDCLIP, AceModel
from medloom.networks.weights import misfits

_TOWERS = {(True, True): "both", (True, False): "image", (False, True): "text"}


def read_checkpoint(sources: Sequence[str]) -> ImportedModel:
    """The adapter's file, and its base: BiomedCLIP, unless the other sources name one."""
    path, content = _find_adapter(sources)
    base = _open_base([own for own in sources if absolute(own) != path] or [BIOMEDCLIP])
    adapter = {key: torch.as_tensor(own) for key, own in flatten(content["weights"]).items()}
    settings = check(AceModel, base.info.settings | _settings(content["metadata"], adapter, path))
    text_blocks = resolved(settings.text_encoder).blocks
    given = {adapter_key(key, text_blocks): own for key, own in adapter.items()}

    with torch.device("meta"):
        network = AceLora(settings)
    wanted = {key: own for key, own in network.named_parameters() if own.requires_grad}
    layers = len({key.partition(".")[0] for key in adapter if key.startswith("layer_")})
    faults = misfits(wanted, given)
    if layers != text_blocks + len(network.encoder.blocks):
        faults = [
            f"the adapter has {layers} layers, but the base has {text_blocks} text blocks and "
            f"{len(network.encoder.blocks)} image blocks"
        ]
    if faults:
        raise UserError(
            f"the base {pretty_path(base.path)} does not fit the adapter {pretty_path(path)}\n"
            f"{listing(faults)}\nGive the base that the adapter was trained on."
        )
    note("An adapter records neither its base nor lora.alpha, which is taken as 1.")
    info = base.info.model_copy(
        update={"recipe": "ace-lora", "is_base": False, "settings": settings.tree()}
    )
    return ImportedModel(info, base.weights() | given, base.tokenizer())


def _find_adapter(sources: Sequence[str]) -> tuple[Path, Tree]:
    files = [path for path in map(absolute, sources) if path.is_file()]
    # The smallest first, so that a base is not read for nothing.
    for path in sorted(files, key=lambda own: own.stat().st_size):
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
        raise UnusableFile(model.path, "is no bare base. Give one of `medloom import open-clip`.")
    return model


def _settings(metadata: Tree, adapter: dict[str, Tensor], path: Path) -> Tree:
    if (position := metadata.get("position", "all")) != "all":
        raise UnusableFile(
            path, f"has LoRA at the position {position!r}, and does not say which blocks those are."
        )
    image, text = (adapter.get(f"{own}_edge_adapter.down.weight") for own in ("img", "text"))
    heads = [own for own in (image, text) if own is not None]
    return {
        "lora": {"rank": metadata.get("r"), "projections": metadata.get("params", list("qkv"))},
        "hypergraph": {
            "towers": _TOWERS.get((image is not None, text is not None), "none"),
            "attended": metadata.get("topk", 5),
            "neighbours": metadata.get("k_nearest", 5),
        }
        | ({"width": len(heads[0])} if heads else {}),
        "published_faults": True,
    }
