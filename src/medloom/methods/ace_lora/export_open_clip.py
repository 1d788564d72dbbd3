"""Export in open_clip's folder layout, which holds the towers and projections, but no heads."""

import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor
from transformers import BertConfig, PreTrainedTokenizerFast

from medloom.core.console import warn
from medloom.core.errors import UserError
from medloom.core.settings import Tree, resolved
from medloom.inference.model import LoadedModel
from medloom.io.files import pretty_path, write_json, write_text
from medloom.io.model_folder import OPEN_CLIP_CONFIG
from medloom.io.torch_files import write_safetensors
from medloom.methods.ace_lora.heads import NewImageProjection
from medloom.methods.ace_lora.network import AceLora
from medloom.methods.ace_lora.published_open_clip import WEIGHTS
from medloom.methods.ace_lora.settings import AceModel, ProjectionSettings
from medloom.networks.encoders.timm import timm_arguments
from medloom.networks.weights import rename_key

EXTRA_WEIGHTS = "beyond_open_clip.safetensors"
RENAMES = {
    r"^encoder\.": "visual.trunk.",
    r"^text_encoder\.blocks\.": "text.transformer.encoder.layer.",
    r"^text_encoder\.": "text.transformer.",
    r"^image_projection\.layers\.0\.": "visual.head.proj.",
    r"^text_projection\.layers\.": "text.proj.",
    r"^text_projection\.weight": "text.proj.weight",
}


def weights(network: AceLora) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Splits the weights, with LoRA merged, into those that open_clip can hold and the rest."""
    state = {rename_key(key, RENAMES): weight for key, weight in network.state_dict().items()}
    if "text.proj.0.weight" in state and "text.proj.2.weight" not in state:
        state["text.proj.weight"] = state.pop("text.proj.0.weight")
    exported = {key: state.pop(key) for key in [*state] if key.startswith(("visual.", "text."))}
    if isinstance(projection := network.image_projection, NewImageProjection):
        weight, bias = _as_one_linear(projection)
        exported |= {"visual.head.proj.weight": weight, "visual.head.proj.bias": bias}
    return exported | {"logit_scale": state.pop("scale").log()}, state


@torch.no_grad()
def _as_one_linear(projection: NewImageProjection) -> tuple[Tensor, Tensor]:
    """Returns the equivalent layer for an image whose regions all deviate equally from `mean`."""
    count = len(projection.weight)
    fractions = torch.tensor(projection.patch_regions).bincount() / len(projection.patch_regions)
    weight = torch.einsum(
        "r,red->ed", count * fractions, projection.weight / projection.std[:, None]
    )
    offset = projection.settings.offset * torch.eye(len(weight))[0]
    return weight, offset - weight @ (fractions @ projection.mean)


def config(settings: AceModel, text_folder: Path) -> Tree:
    images, projection = settings.images, resolved(settings.projection)
    name, arguments = timm_arguments(settings.backbone, 3, images.size)
    if isinstance(projection, ProjectionSettings):
        image: dict[str, Any] = {"timm_pool": "", "timm_proj_bias": projection.image_bias}
        text = {"hf_proj_type": projection.text, "hf_pooler_type": "cls_last_hidden_state_pooler"}
    else:
        image = {"timm_pool": "avg", "timm_proj_bias": True}
        text = {"hf_proj_type": "linear", "hf_pooler_type": "mean_pooler"}
    image |= {"timm_model_name": name, "timm_proj": "linear", "image_size": images.size}
    del arguments["in_chans"]
    # Older versions of open_clip know no such key, and BiomedCLIP needs none.
    if arguments != {"img_size": 224} or not name.endswith("224"):
        image["timm_model_kwargs"] = arguments
    text |= dict.fromkeys(("hf_model_name", "hf_tokenizer_name"), str(text_folder))
    text_config = text | {"hf_model_pretrained": False, "context_length": settings.text.length}
    return {
        "model_cfg": {"embed_dim": projection.width, "vision_cfg": image, "text_cfg": text_config},
        "preprocess_cfg": {
            "mean": images.mean,
            "std": images.std,
            "interpolation": images.resampling,
            "resize_mode": "squash" if images.fit == "squash" else "shortest",
        },
    }


def _limitations(settings: AceModel) -> list[str]:
    """Describes each part of the model that open_clip cannot hold."""
    missing = []
    if settings.hypergraph.towers != "none":
        missing.append(
            "The hypergraph heads are left out. They need every projected token and the class "
            "token's attention in the last block, and open_clip gives one pooled token."
        )
    if not isinstance(settings.projection, ProjectionSettings):
        missing.append(
            "This model has a projection for each image region, but open_clip has only one, which "
            "is their mean. Evaluate it before you rely on its prompts."
        )
    return missing


def write(model: LoadedModel, draft: Path, path: Path) -> str:
    network = model.network
    assert isinstance(network, AceLora) and model.folder
    if model.settings.backbone.library != "timm":
        raise UserError(
            f"open_clip needs an image tower of timm, and {model} has another. Try --format onnx."
        )
    state, extra = weights(network)
    write_safetensors(draft / WEIGHTS[0], state)
    write_json(draft / OPEN_CLIP_CONFIG, config(model.settings, text_folder=path))
    sizes = network.text_encoder.settings
    arguments = sizes.for_transformers(model.settings.dropout)
    BertConfig(**arguments, pad_token_id=sizes.pad_id).save_pretrained(draft)
    tokenizer = Tokenizer.from_str(model.folder.tokenizer())
    pad = tokenizer.id_to_token(sizes.pad_id)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=pad).save_pretrained(draft)

    missing = _limitations(model.settings)
    if missing:
        write_safetensors(draft / EXTRA_WEIGHTS, extra)
        missing += [
            f"{EXTRA_WEIGHTS} has those weights. --format onnx keeps the whole image model."
        ]
        warn("open_clip's embeddings differ from this model's.\n" + "\n".join(missing))
    notes = [
        "# A medloom model for open_clip",
        "Its LoRA is merged into the towers. It is for research, not for clinical use.",
        *missing,
        f"open_clip finds the text tower's sizes by a path. If this folder moves, put its new "
        f"path, or its name on the Hub, under `hf_model_name` in {OPEN_CLIP_CONFIG}.",
    ]
    write_text(draft / "README.md", "\n\n".join(notes) + "\n")
    name = json.dumps(f"local-dir:{pretty_path(path)}")
    return f"In Python: open_clip.create_model_and_transforms({name})"
