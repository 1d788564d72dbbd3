"""Checkpoints of github.com/passerby233/keratitis_imb and of byol-pytorch, as medloom models."""

import re
from collections.abc import Sequence

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from medloom.io.files import UnusableFile
from medloom.io.model_folder import COLOUR, ImportedModel
from medloom.io.torch_files import only_file, read_state_dict
from medloom.methods.base import imported_info
from medloom.networks.encoders.timm import build_backbone
from medloom.networks.settings import BackboneSettings
from medloom.networks.weights import UNWRAP, renamed

BACKBONES = (
    *("densenet121", "densenet161", "densenet169", "densenet201"),
    *("resnet18", "resnet34", "resnet50", "resnet101", "resnet152"),
    *("resnext50_32x4d", "resnext101_32x8d", "wide_resnet50_2", "wide_resnet101_2"),
)
"""The candidates: a checkpoint records neither its architecture nor its normalisation."""

SCRIPT_NORMALISATION = {"mean": [0.5444, 0.3120, 0.2602], "std": [0.2240, 0.1733, 0.1637]}
LIBRARY_NORMALISATION = {"mean": [*IMAGENET_DEFAULT_MEAN], "std": [*IMAGENET_DEFAULT_STD]}

RENAMES = {
    **UNWRAP,
    r"^learner\.": "",  # byol-pytorch's Lightning module
    r"^(?!online_|target_encoder|net\.)": "net.",  # a bare backbone
    r"^(online_encoder\.)?net\.": "encoder.",
    r"^target_encoder\.net\.": "target.encoder.",
    r"^online_encoder\.projector\.(net\.)?": "projector.",
    r"^target_encoder\.projector\.(net\.)?": "target.projector.",
    r"^online_predictor\.(net\.)?": "predictor.",
    r"^(target\.)?encoder\.(classifier|fc)\..*": "",  # it was never trained
}


def read_checkpoint(sources: Sequence[str]) -> ImportedModel:
    """Reads the online backbone from a state dict of the backbone or of the whole learner."""
    path = only_file(sources)
    state = read_state_dict(path)
    learner = renamed(state, RENAMES)
    weights = {key: weight for key, weight in learner.items() if key.startswith("encoder.")}
    fractions = {name: _matching_fraction(name, weights) for name in BACKBONES}
    best = max(fractions, key=fractions.__getitem__)
    if fractions[best] < 0.5:
        raise UnusableFile(
            path,
            f"holds no DenseNet or ResNet: at best {fractions[best]:.0%} of the tensors "
            "match. Give a byol_EPOCH.pth file, or the state dict of a backbone or a learner.",
        )
    images = {"size": 224, "channels": 3, "white": 255}
    normalisation = SCRIPT_NORMALISATION if _is_from_script(state) else LIBRARY_NORMALISATION
    settings = {"backbone": {"name": best}, "images": images | normalisation}
    info = imported_info("byol", recipe="byol", modalities=(COLOUR,), settings=settings)
    return ImportedModel(info, weights)


def _is_from_script(state: dict[str, Tensor]) -> bool:
    """Only the script's classifier lacks a bias, and only its heads wrap their layers in `net`."""
    classifiers = (key for key in state if re.search(r"(^|\.)(classifier|fc)\.weight$", key))
    lacks_bias = any(key.removesuffix("weight") + "bias" not in state for key in classifiers)
    return lacks_bias or any("online_predictor.net." in key for key in state)


def _matching_fraction(name: str, weights: dict[str, Tensor]) -> float:
    with torch.device("meta"):
        state = build_backbone(BackboneSettings(name=name), 3, 224).state_dict(prefix="encoder.")
    matching = sum(state[key].shape == weights[key].shape for key in state.keys() & weights.keys())
    return matching / len(state.keys() | weights.keys())
