"""An image-text model's towers, in the folder that open_clip keeps on the Hugging Face Hub."""

import json
from pathlib import Path

from transformers import PreTrainedTokenizerFast

from medloom.commands.open_model import OpenModel
from medloom.core.console import warn
from medloom.core.errors import UserError
from medloom.io.files import pretty_path, write_json, write_text
from medloom.io.model_folder import OPEN_CLIP_CONFIG
from medloom.io.torch_files import write_safetensors
from medloom.methods.ace_lora import to_open_clip
from medloom.methods.ace_lora.network import AceLora
from medloom.methods.ace_lora.published_open_clip import WEIGHTS
from medloom.networks.encoders.text import bert_config

BEYOND = "beyond_open_clip.safetensors"


def write(model: OpenModel, draft: Path, path: Path) -> str:
    from tokenizers import Tokenizer

    network = model.network
    if not isinstance(network, AceLora):
        raise UserError(f"{pretty_path(model.path)} is no model of ace-lora. Try --format onnx.")
    weights, beyond = to_open_clip.weights(network)
    write_safetensors(draft / WEIGHTS[0], weights)
    write_json(draft / OPEN_CLIP_CONFIG, to_open_clip.config(model.settings, text_folder=path))
    sizes = network.text_encoder.settings
    bert_config(sizes, model.settings.dropout, sizes.pad_id).save_pretrained(draft)
    tokenizer = Tokenizer.from_str(model.folder.tokenizer())
    pad = tokenizer.id_to_token(sizes.pad_id)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=pad).save_pretrained(draft)

    missing = to_open_clip.what_is_missing(model.settings)
    if missing:
        write_safetensors(draft / BEYOND, beyond)
        missing += [f"{BEYOND} has those weights. --format onnx keeps the whole image side."]
        warn("open_clip's embeddings differ from this model's.\n" + "\n".join(missing))
    notes = [
        "# A medloom model for open_clip",
        "Its LoRA is merged into the towers. It is for research, not for clinical use.",
        *missing,
        f"open_clip finds the text tower's sizes by a path. If this folder moves, put its new "
        f"place, or its name on the Hub, under `hf_model_name` in {OPEN_CLIP_CONFIG}.",
    ]
    write_text(draft / "README.md", "\n\n".join(notes) + "\n")
    name = json.dumps(f"local-dir:{pretty_path(path)}")
    return f"In Python: open_clip.create_model_and_transforms({name})"
