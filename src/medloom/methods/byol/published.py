"""Checkpoints of github.com/passerby233/keratitis_imb and of byol-pytorch, as medloom models."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from medloom.data.preprocessing.resize import Resize
from medloom.io.files import UnusableFile
from medloom.io.model_folder import COLOUR, ImportedModel, ModelInfo
from medloom.io.torch_files import only_file, read_state_dict
from medloom.networks.encoders.timm import TimmEncoder, build_backbone
from medloom.networks.settings import BackboneSettings
from medloom.tasks.embedding.task import Embedding

BACKBONES = (
    *("densenet121", "densenet161", "densenet169", "densenet201"),
    *("resnet18", "resnet34", "resnet50", "resnet101", "resnet152"),
    *("resnext50_32x4d", "resnext101_32x8d", "wide_resnet50_2", "wide_resnet101_2"),
)
"""A file names neither its architecture nor its normalisation."""

SCRIPT_COLOURS = {"mean": [0.5444, 0.3120, 0.2602], "std": [0.2240, 0.1733, 0.1637]}
LIBRARY_COLOURS = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}

_RENAMES = {
    r"^(module\.|_orig_mod\.)+": "",
    r"^(?!online_|target_encoder|net\.)": "net.",  # a bare backbone
    r"^(online_encoder\.)?net\.": "encoder.",
    r"^target_encoder\.net\.": "target.encoder.",
    r"^online_encoder\.projector\.(net\.)?": "projector.",
    r"^target_encoder\.projector\.(net\.)?": "target.projector.",
    r"^online_predictor\.(net\.)?": "predictor.",
}
_CLASSIFIER = re.compile(r"(target\.)?encoder\.(classifier|fc)\..*")


def rename_key(published: str) -> str | None:
    """medloom's name for a published tensor, or None for the classifier, which never trained."""
    key = published
    for pattern, replacement in _RENAMES.items():
        key = re.sub(pattern, replacement, key, count=1)
    return None if _CLASSIFIER.fullmatch(key) else key


def read_checkpoint(sources: Sequence[str]) -> ImportedModel:
    """The online backbone, from a file of that alone or of the whole learner."""
    path = only_file(sources)
    state = read_state_dict(path)
    weights = {
        key: weight
        for name, weight in state.items()
        if (key := rename_key(name)) and key.startswith("encoder.")
    }
    shares = {name: _share_that_fits(name, weights) for name in BACKBONES}
    best = max(shares, key=shares.__getitem__)
    if shares[best] < 0.5:
        raise UnusableFile(
            path,
            f"holds no DenseNet or ResNet: at best {shares[best]:.0%} of the tensors "
            "match. Give a byol_EPOCH.pth file, or the state dict of a backbone or a learner.",
        )
    from_library = any(re.search(r"online_predictor\.\d", name) for name in state)
    images = {"size": 224, "channels": 3, "white": 255}
    settings = {
        "backbone": {"name": best},
        "images": images | (LIBRARY_COLOURS if from_library else SCRIPT_COLOURS),
    }
    info = ModelInfo(
        method="byol",
        recipe="byol",
        task=Embedding.name,
        encoder=TimmEncoder.name,
        preprocessor=Resize.name,
        modalities=(COLOUR,),
        settings=settings,
    )
    return ImportedModel(info, weights)


def _share_that_fits(name: str, weights: dict[str, Tensor]) -> float:
    with torch.device("meta"):
        wanted = build_backbone(BackboneSettings(name=name), 3, 224).state_dict(prefix="encoder.")
    fitting = sum(key in wanted and wanted[key].shape == own.shape for key, own in weights.items())
    return fitting / len(wanted.keys() | weights.keys())
