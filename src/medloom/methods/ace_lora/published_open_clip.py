"""An open_clip model with a timm ViT and a BERT, such as BiomedCLIP, as a base."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from torch import Tensor

from medloom.core.errors import UserError
from medloom.core.settings import Tree
from medloom.io import hub
from medloom.io.files import UnusableFile, absolute, pretty_path, read_json
from medloom.io.model_folder import OPEN_CLIP_CONFIG, ImportedModel
from medloom.io.torch_files import read_state_dict
from medloom.methods.ace_lora.paired_base import BERT_RENAMES, base_info, bert_settings
from medloom.networks.pretrained import Base, read_tokenizer
from medloom.networks.weights import UNWRAP, renamed

WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
CLIP_NORMALISATION = {"mean": OPENAI_CLIP_MEAN, "std": OPENAI_CLIP_STD}
BASE_SIZED_BERTS = (
    "microsoft/BiomedNLP-BiomedBERT-base-uncased-abstract",
    "microsoft/BiomedNLP-PubMedBERT-base-uncased-abstract",
)
"""The two names of BiomedCLIP's text tower. Knowing its sizes lets a folder open offline."""


RENAMES = {
    **UNWRAP,
    r"^text\.transformer\.": "",
    **BERT_RENAMES,
    r"^visual\.trunk\.": "encoder.",
    r"^visual\.head\.proj\.": "image_projection.layers.0.",
    r"^text\.proj\.(?=weight)": "text_projection.layers.0.",
    r"^text\.proj\.": "text_projection.layers.",
    r"^logit_scale$": "scale",
}


def read_checkpoint(sources: Sequence[str]) -> ImportedModel:
    base = open_clip_base(sources)
    return ImportedModel(base.info, base.weights(), base.tokenizer())


def open_clip_base(sources: Sequence[str]) -> Base:
    """Opens a Hub name, a folder, or files: the weights, and the config if it is elsewhere."""
    files = [path for path in map(absolute, sources) if path.is_file()]
    if len(sources) > 1 and len(files) < len(sources):
        raise UserError(f"the base is one folder or hub name, or files; not {', '.join(sources)}.")
    location = str(files[0].parent) if files else sources[0]
    config_file = next((path for path in files if path.name == OPEN_CLIP_CONFIG), None)
    config_file = config_file or hub.fetch(location, [OPEN_CLIP_CONFIG])
    try:
        settings, text = _settings(read_json(config_file), config_file)
    except (AttributeError, KeyError, TypeError) as error:
        raise UnusableFile(
            config_file, f"is not an open_clip config ({error!r}). Copy it again."
        ) from None

    bert = text["hf_model_name"]
    tokenizer, pad_id = read_tokenizer([location, text.get("hf_tokenizer_name") or bert])
    settings["text_encoder"] = _bert(bert, config_file.parent) | {"pad_id": pad_id}
    file = next((path for path in files if path.suffix not in (".json", ".txt")), None)
    read = partial(_read_weights, file or hub.fetch(location, WEIGHTS))
    return Base(Path(location), base_info(settings, "open-clip", [location]), read, tokenizer)


def _settings(config: Tree, path: Path) -> tuple[Tree, Tree]:
    """Returns the model's settings except for the text tower's sizes, and that tower's config."""
    model, preprocessing = config["model_cfg"], config.get("preprocess_cfg", {})
    image, text = model["vision_cfg"], model["text_cfg"]
    for part, key in ((image, "timm_model_name"), (text, "hf_model_name")):
        if not part.get(key):
            raise UnusableFile(
                path,
                f"has no {key}, so it uses open_clip's native towers. "
                "Give a model with a timm ViT and a BERT, such as BiomedCLIP.",
            )
    # The defaults are open_clip's. Its older configs name these two without `hf_`.
    text_projection = text.get("hf_proj_type", text.get("proj", "mlp"))
    pooler = text.get("hf_pooler_type", text.get("pooler_type", "mean_pooler"))
    for key, value, supported in (
        ("timm_pool", image.get("timm_pool", "avg"), ("token", "")),
        ("timm_proj", image.get("timm_proj", "linear"), ("linear",)),
        ("hf_proj_type", text_projection, ("mlp", "linear")),
        ("hf_pooler_type", pooler, ("cls_last_hidden_state_pooler",)),
    ):
        if value not in supported:
            raise UnusableFile(
                path,
                f"has the {key} {value!r}, but ACE-LoRA projects the class token, and needs "
                f"{supported[0]!r}. Give another base.",
            )
    options = image.get("timm_model_kwargs") or {}
    geometry = {"size": image.get("image_size", 224), "fit": "crop", "resampling": "bicubic"}
    return {
        "backbone": {
            "name": image["timm_model_name"],
            "options": {key: value for key, value in options.items() if key != "img_size"},
        },
        "images": geometry
        | {"channels": 3, "white": 255}
        | {key: preprocessing.get(key, default) for key, default in CLIP_NORMALISATION.items()},
        "projection": {
            "width": model["embed_dim"],
            "text": text_projection,
            "image_bias": image.get("timm_proj_bias", False),
        },
        "text": {"length": text.get("context_length", 77)},
    }, text


def _bert(name: str, folder: Path) -> Tree:
    """The number of heads cannot be read from the weights, so BERT's own config is needed."""
    local_config = folder / "config.json"
    if local_config.is_file() and "num_attention_heads" in (config := read_json(local_config)):
        return bert_settings(config, pretty_path(local_config))
    if name in BASE_SIZED_BERTS:
        return {}
    return bert_settings(read_json(hub.fetch(name, ["config.json"])), name)


def _read_weights(file: Path) -> dict[str, Tensor]:
    weights = renamed(read_state_dict(file), RENAMES)
    if "scale" in weights:  # in float64, so that the base's digest is the same on every CPU
        weights["scale"] = weights["scale"].double().exp().float()
    return weights
