"""Tiny text encoders and a terminology file for SAT."""

import json
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

_FOLDER = TemporaryDirectory()
BASE = Path(_FOLDER.name)
"""This folder is filled by `write_base`."""

SIDES = ["left", "right", "upper", "lower", "front", "back"]
THINGS = ["cyst", "mole", "scar", "lung", "heart", "vein", "bone", "duct", "lobe", "gland"]
WORDS = [*SIDES, *THINGS, "box", "both", "bright", "dark", "is", "a", "part", "of", "the", "on"]

_COMMON = {"device": "cpu", "precision": "fp32", "crop": [16, 16, 8], "base": str(BASE)}
_COMMON |= {"unet.widths": [8, 8, 16], "unet.projection_width": 16, "width": 16, "text.length": 12}
_SAT = _COMMON | {"batch_size": 2, "window.size": None, "window.batch": 12}
_SAT |= {"decoder.layers": 1, "decoder.mlp_width": 32, "decoder.mask_heads": [16, 16]}
_KNOWLEDGE = _COMMON | {"batch_size": 8, "text.trained_layers": 1}
TINY = dict.fromkeys(("sat-nano", "sat-pro", "sat-small"), _SAT)
TINY |= dict.fromkeys(("sat-knowledge", "sat-knowledge-small"), _KNOWLEDGE)


def write_vocabulary(folder):
    (folder / "vocab.txt").write_text(
        "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
    )


def write_base(folder=BASE, kind="bert"):
    from transformers import AutoConfig, AutoModel

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32, "vocab_size": 40, "max_position_embeddings": 20}
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model(kind, initializer_range=0.3, **sizes))
    model.save_pretrained(folder)
    write_vocabulary(folder)
    return model.eval()


def write_terms(folder):
    folder.mkdir(exist_ok=True)
    terms = {
        f"{side} {thing}": {
            "cleaned_definition": f"a part of the {thing} on the {side}",
            "synonyms": [f"{thing} on the {side}"],
            "relations": [["is part of", thing]],
        }
        for side, thing in product(SIDES, THINGS)
    }
    (folder / "anatomy.json").write_text(json.dumps(terms))
    return folder
