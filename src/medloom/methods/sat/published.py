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
from medloom.data.preprocessing.resample_channels import ResampleChannels
from medloom.io import hub
from medloom.io.files import UnusableFile, absolute, read_json
from medloom.io.formats.sat_arrays import SPACING_MM
from medloom.io.model_folder import ImportedModel, ModelInfo
from medloom.io.torch_files import read_torch_file
from medloom.methods.sat import keys
from medloom.methods.sat.base import marked_tokenizer, tower_settings
from medloom.methods.sat.settings import BIOLORD
from medloom.networks.encoders.plain_unet import PlainUNetEncoder
from medloom.networks.weights import renamed
from medloom.tasks.prompted_segmentation.task import PromptedSegmentation
from medloom.tasks.term_retrieval.task import TermRetrieval

MPNET = "sentence-transformers/all-mpnet-base-v2"
"""What BioLORD was fine-tuned from. The files hold all weights, but no sizes or vocabulary."""
MODALITIES = ("ct", "mr", "us", "pet", "microscopy")
USAGE = "Give both files of one pair, as in: medloom import sat nano.pth nano_text_encoder.pth"

Weights = dict[str, Tensor]


def read_checkpoint(sources: Sequence[str]) -> ImportedModel:
    """A network and its text encoder, or a knowledge checkpoint alone.

    A JSON file among them lists the terms, and a folder stands in for `MPNET`.
    """
    paths = [*map(absolute, sources)]
    folders = [str(path) for path in paths if path.is_dir()]
    lists = [path for path in paths if path.suffix == ".json"]
    files = _by_kind([path for path in paths if not path.is_dir() and path not in lists])
    if "text" not in files:
        raise UserError(f"the text encoder's file is missing. {USAGE}")
    text = renamed(files["text"]["model_state_dict"], keys.TEXT)
    is_knowledge = "log_scale" in text
    if is_knowledge and "network" in files:
        raise UserError(f"a knowledge checkpoint starts a training, and cannot predict. {USAGE}")
    if not is_knowledge and "network" not in files:
        raise UserError(f"the network's file is missing. {USAGE}")
    network = {} if is_knowledge else renamed(files["network"]["model_state_dict"], keys.NETWORK)
    if (
        network
        and (steps := {own.get("step") for own in files.values()} - {None})
        and len(steps) > 1
    ):
        warn("the two files are of different steps. Check that they are one pair.")

    source = folders[0] if folders else MPNET
    tower = tower_settings(read_json(hub.fetch(source, ["config.json"])), source)
    weights = text | network
    try:
        settings = _sizes(weights) | {"text_encoder": tower.tree()}
    except KeyError as error:
        raise UserError(
            f"the files lack {error.args[0]}: only the U-Net models can be read."
        ) from None
    names = settings["modalities"]
    prepared = {"spacing_mm": SPACING_MM, "intensity": "clipped"}
    settings |= {
        "crop": (288, 288, 96),
        "preparation": {"modalities": dict.fromkeys(names, prepared)},
    }
    if is_knowledge:
        settings["atlas_stage"] = "atlas_loss" in files["text"]
    terms = _terms(lists[0]) if lists else {}
    info = ModelInfo(
        method="sat.knowledge" if is_knowledge else "sat",
        recipe="sat-knowledge" if is_knowledge else _recipe(settings),
        task=(TermRetrieval if is_knowledge else PromptedSegmentation).name,
        encoder=PlainUNetEncoder.name,
        preprocessor=ResampleChannels.name,
        modalities=tuple((name,) for name in names),
        labels=dict(enumerate(terms, start=1)),
        label_modalities={n: own for n, own in enumerate(terms.values(), start=1) if own},
        settings=settings,
        bases=(BIOLORD,),
    )
    unchanged = {
        "text_projection.mean": torch.zeros(tower.width),
        "text_projection.std": torch.ones(()),
    }
    return ImportedModel(info, weights | unchanged, marked_tokenizer(source))


def _by_kind(paths: Sequence[Path]) -> dict[str, Tree]:
    files: dict[str, Tree] = {}
    for path in paths:
        content = read_torch_file(path, mapped=True)
        state = content.get("model_state_dict") if isinstance(content, dict) else None
        parts = {str(key).removeprefix("module.").partition(".")[0] for key in state or ()}
        kind = "network" if "backbone" in parts else "text" if "text_tower" in parts else None
        if kind is None:
            raise UnusableFile(path, f"is neither SAT's network nor its text encoder. {USAGE}")
        if files.setdefault(kind, content) is not content:
            raise UnusableFile(path, f"is a second {kind} file. {USAGE}")
    return files


def _sizes(weights: Weights) -> Tree:
    def lengths(pattern: str) -> list[int]:
        """Of the tensors that `pattern` names with 0, 1, ... A missing first one is an error."""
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
    return sizes | {"decoder": {"layers": len(layers), "mlp_width": layers[0], "mask_heads": heads}}


def _recipe(settings: Tree) -> str:
    return "sat-pro" if settings["unet"]["blocks"] > 2 else "sat-nano"


def _terms(path: Path) -> dict[str, tuple[str, ...]]:
    """Each term's modalities."""
    try:
        listed = read_json(path)["terms"]
        return {
            label_key(term): tuple(map(modality_name, own.get("modalities", ())))
            for term, own in listed.items()
        }
    except (KeyError, AttributeError, TypeError):
        raise UnusableFile(
            path, 'must list the terms as {"terms": {"liver": {"modalities": ["ct"]}}}.'
        ) from None
