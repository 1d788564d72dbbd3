"""The released files of github.com/zhaoziheng/SAT and SAT-Pretrain, as a medloom model."""

from collections.abc import Sequence
from itertools import count, takewhile
from pathlib import Path

import torch
from torch import Tensor

from medloom.core.console import warn
from medloom.core.errors import UserError
from medloom.core.settings import Tree
from medloom.data.cases import modality_name
from medloom.data.labels import label_key
from medloom.io.files import UnusableFile, absolute, read_json
from medloom.io.formats.sat_arrays import SPACING_MM
from medloom.io.model_folder import ImportedModel
from medloom.io.torch_files import read_torch_file
from medloom.methods.base import imported_info
from medloom.methods.sat.settings import BIOLORD
from medloom.methods.sat.text_encoder import marked_tokenizer, tower_settings
from medloom.networks.weights import Renames, renamed

MPNET = "sentence-transformers/all-mpnet-base-v2"
"""BioLORD's base model. The released files hold all weights, but no sizes or vocabulary."""
MODALITIES = ("ct", "mr", "us", "pet", "microscopy")
USAGE = "Give both files of one pair, as in: medloom import sat nano.pth nano_text_encoder.pth"

TEXT_RENAMES = {
    r"^module\.": "",
    r"^model\.": "text_tower.biolord.",  # BERT and MedCPT
    r"^text_tower\.biolord\.(pooler\..*|embeddings\.position_ids)$|.*\.all_modules\..*": "",
    r"^text_tower\.biolord\.": "text_encoder.model.",
    r"^projection_layer\.": "text_projection.layers.",
    r"^modality_embed\.": "modalities.",
    r"^temperature$": "log_scale",
    r"^atlas_tower\.encoder\.stages\.(\d)\.0\.convs\.": r"encoder.levels.\1.",
    r"^atlas_tower\.projection_layer\.": "token_projection.",
}
NETWORK_RENAMES: Renames = {
    r"^module\.": "",
    r".*\.(all_modules|norm1)\..*": "",
    r"^backbone\.encoder\.stages\.(\d)\.0\.convs\.": r"encoder.levels.\1.",
    # The published decoder counts from its coarsest level.
    r"^backbone\.decoder\.stages\.(\d)\.convs": lambda n: f"decoder.levels.{4 - int(n[1])}.blocks",
    r"^backbone\.decoder\.transpconvs\.(\d)": lambda n: f"decoder.levels.{4 - int(n[1])}.up",
    r"^projection_layer\.": "token_projection.",
    r"^query_proj\.": "query_projection.",
    r"^mask_embed_proj\.": "mask_heads.0.",
    **{rf"^mid_mask_embed_proj\.{n}\.": f"mask_heads.{n + 1}." for n in range(3)},
    r"^transformer_decoder\.": "query_decoder.",
    r"\.multihead_attn\.": ".attention.",
    r"\.norm2\.": ".attention_norm.",
    r"\.norm3\.": ".mlp_norm.",
    r"\.linear1\.": ".widen.",
    r"\.linear2\.": ".narrow.",
}


def read_checkpoint(sources: Sequence[str]) -> ImportedModel:
    """Reads a network and its text encoder, or a knowledge checkpoint alone.

    A JSON file among the sources lists the terms, and a folder replaces `MPNET`.
    """
    paths = [*map(absolute, sources)]
    folders = [str(path) for path in paths if path.is_dir()]
    term_files = [path for path in paths if path.suffix == ".json"]
    files = _by_kind([path for path in paths if not path.is_dir() and path not in term_files])
    if "text" not in files:
        raise UserError(f"the text encoder's file is missing. {USAGE}")
    text = renamed(files["text"]["model_state_dict"], TEXT_RENAMES)
    is_knowledge = "log_scale" in text
    if is_knowledge and "network" in files:
        raise UserError(f"a knowledge checkpoint can only initialise training. {USAGE}")
    if not is_knowledge and "network" not in files:
        raise UserError(f"the network's file is missing. {USAGE}")
    network = {} if is_knowledge else renamed(files["network"]["model_state_dict"], NETWORK_RENAMES)
    if network and len({content.get("step") for content in files.values()} - {None}) > 1:
        warn("the two files were saved at different steps. Check that they are one pair.")

    is_plain_bert = "text_projection.layers.0.weight" not in text
    if is_plain_bert and not folders:
        raise UserError(
            "the text encoder is a BERT or MedCPT, and its file does not hold the vocabulary. "
            "Also give the folder of google-bert/bert-base-uncased or ncbi/MedCPT-Query-Encoder."
        )
    source = folders[0] if folders else MPNET
    tower, weights = tower_settings(source), text | network
    try:
        settings = _sizes(weights) | {"text_encoder": tower.tree()}
    except KeyError as error:
        raise UserError(
            f"the files lack {error.args[0]}: only the U-Net models can be read."
        ) from None
    if is_plain_bert:
        settings["text"] = {"pooling": "class-token", "projection": False, "length": 64}
    names = settings["modalities"]
    preprocessing = {"spacing_mm": SPACING_MM, "intensity": "clipped"}
    settings["crop"] = (288, 288, 96)
    settings["preparation"] = {"modalities": dict.fromkeys(names, preprocessing)}
    if is_knowledge:
        settings["atlas_stage"] = "atlas_loss" in files["text"]
    terms = _terms(term_files[0]) if term_files else {}
    recipe = "sat-pro" if settings["unet"]["blocks"] > 2 else "sat-nano"
    info = imported_info(
        "sat.knowledge" if is_knowledge else "sat",
        recipe="sat-knowledge" if is_knowledge else recipe,
        modalities=tuple((name,) for name in names),
        labels=dict(enumerate(terms, start=1)),
        label_modalities={n: seen for n, seen in enumerate(terms.values(), start=1) if seen},
        settings=settings,
        bases=(BIOLORD,),
    )
    # The published network does not standardise.
    weights["text_projection.mean"] = torch.zeros(tower.width)
    weights["text_projection.std"] = torch.ones(())
    return ImportedModel(info, weights, marked_tokenizer(source))


def _by_kind(paths: Sequence[Path]) -> dict[str, Tree]:
    files: dict[str, Tree] = {}
    for path in paths:
        content = read_torch_file(path, mapped=True)
        state = content.get("model_state_dict") if isinstance(content, dict) else None
        parts = {str(key).removeprefix("module.").partition(".")[0] for key in state or ()}
        kind = "network" if "backbone" in parts else "text" if "modality_embed" in parts else None
        if kind is None:
            raise UnusableFile(path, f"is neither SAT's network nor its text encoder. {USAGE}")
        if files.setdefault(kind, content) is not content:
            raise UnusableFile(path, f"is a second {kind} file. {USAGE}")
    return files


def _sizes(weights: dict[str, Tensor]) -> Tree:
    def lengths(pattern: str) -> list[int]:
        """Returns the lengths of the tensors that `pattern` numbers. The first must exist."""
        later = takewhile(weights.__contains__, map(pattern.format, count(1)))
        return [len(weights[key]) for key in (pattern.format(0), *later)]

    rows, width = weights["modalities.weight"].shape
    unet = {
        "widths": lengths("encoder.levels.{}.0.conv.weight"),
        "blocks": len(lengths("encoder.levels.0.{}.conv.weight")),
        "projection_width": len(weights["token_projection.0.weight"]),
    }
    sizes = {"unet": unet, "width": width, "modalities": MODALITIES[:rows]}
    if "log_scale" in weights:
        return sizes
    layers = lengths("query_decoder.layers.{}.widen.weight")
    heads = lengths("mask_heads.{}.0.weight")
    decoder: Tree = {"layers": len(layers), "mlp_width": layers[0], "mask_heads": heads}
    if "query_projection.0.weight" in weights:
        decoder["width"] = len(weights["query_decoder.norm.weight"])
    return sizes | {"decoder": decoder}


def _terms(path: Path) -> dict[str, tuple[str, ...]]:
    """Reads each term's modalities."""
    try:
        listed = read_json(path)["terms"]
        return {
            label_key(term): tuple(map(modality_name, entry.get("modalities", ())))
            for term, entry in listed.items()
        }
    except (KeyError, AttributeError, TypeError):
        raise UnusableFile(
            path, 'must list the terms as {"terms": {"liver": {"modalities": ["ct"]}}}.'
        ) from None
