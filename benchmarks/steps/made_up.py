"""Builds each published recipe on synthetic data and random weights, at their real cost."""

import json
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from support import phantoms, reports, terms
from support.runs import training_of

SAT = {"decoder.dropout": 0}
BYOL = {"batch_size": 4}, {"batch_size": 128}
SIZES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "hyspark": ({"batch_size": 1, "crop": [48] * 3}, {"batch_size": 4, "crop": [96] * 3}),
    "ace-lora": ({"batch_size": 4, "dropout": 0}, {"batch_size": 64, "dropout": 0}),
    "sat-nano": (
        SAT | {"batch_size": 1, "crop": [64, 64, 32], "sampling.prompts": 8},
        SAT | {"batch_size": 2, "crop": [288, 288, 64]},
    ),
    "sat-pro": (
        SAT | {"batch_size": 1, "crop": [64, 32, 32], "sampling.prompts": 8},
        SAT | {"batch_size": 1, "crop": [288, 288, 64]},
    ),
    "sat-knowledge": (
        {"batch_size": 8, "atlas.crops": 1, "crop": [64, 64, 32], "text.dropout": 0},
        {"batch_size": 32, "atlas.crops": 1, "crop": [288, 288, 96], "text.dropout": 0},
    ),
    "simsiam": BYOL,
    "byol": BYOL,
    "hyspark-finetune": ({"batch_size": 1, "crop": [48] * 3}, {"batch_size": 4, "crop": [96] * 3}),
    "classify": ({"batch_size": 4}, {"batch_size": 32}),
}
"""Each recipe has settings for a CPU and for a GPU. The plain versions have no dropout."""

WHOLE_BATCH = {"micro_batch_size": None, "recompute": False}
"""The plain versions have neither gradient accumulation nor gradient checkpointing."""
REPORT_TOKENS = 60
STRUCTURES = {"hyspark-finetune": 13}
"""This matches the published network's output layer. Other recipes get 32 structures."""


def synthetic_training(recipe: str, on_gpu: bool, folder: Path, sizes: dict[str, Any]) -> Any:
    settings = SIZES[recipe][on_gpu] | WHOLE_BATCH | sizes | {"steps": 10**6}
    if "crop" in settings:
        data = [_volumes(folder / recipe, settings["crop"], STRUCTURES.get(recipe, 32))]
        settings["preparation.spacing_mm"] = [1, 1, 1]
    else:
        data = [write_images(folder / recipe, settings["batch_size"])]
    if recipe == "sat-knowledge":
        data.append(terms.write_terms(folder / "terms"))
    return training_of(recipe, data, settings | base_model(recipe, folder))


def base_model(recipe: str, folder: Path, tiny: bool = False) -> dict[str, str]:
    """Returns the setting for a random model in place of any that the recipe would download."""
    if recipe == "ace-lora":
        if not (base := folder / "clip").exists():
            reports.write_open_clip(base, tiny)
    elif recipe.startswith("sat"):
        if not (base := folder / "text-encoder").exists():
            _write_text_encoder(base, tiny)
    else:
        return {}
    return {"base": str(base)}


def _volumes(folder: Path, shape: list[int], structures: int) -> Path:
    rng = np.random.default_rng(0)
    for name in ("a", "b"):
        blocks = rng.integers(0, structures + 1, [side // 4 for side in shape], np.uint8)
        mask = np.kron(blocks, np.ones((4, 4, 4), np.uint8))
        phantoms.save(folder / f"labelsTr/{name}.nii", mask)
        phantoms.save(folder / f"imagesTr/{name}_0000.nii", rng.integers(1, 500, shape, np.int16))
    names = ["background", *map(" ".join, product(terms.SIDES, terms.THINGS))][: structures + 1]
    labels = {name: value for value, name in enumerate(names)}
    (folder / "dataset.json").write_text(
        json.dumps({"channel_names": {0: "MRI"}, "labels": labels})
    )
    return folder


def write_images(folder: Path, train: int, val: int = 0) -> Path:
    """Returns a table of images, each with a report and a class. An existing one is kept."""
    if (table := folder / "table.csv").exists():
        return table
    rng, rows = np.random.default_rng(0), []
    folder.mkdir(exist_ok=True)
    for index in range(train + val):
        coarse = Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8))
        coarse.resize((256, 256)).save(folder / f"{index}.jpg")
        words = rng.choice(reports.WORDS, REPORT_TOKENS - 2 + rng.integers(-20, 21))
        split = "train" if index < train else "val"
        row = {"image": f"{index}.jpg", "text": " ".join(words), "split": split}
        rows.append(row | {"label": terms.THINGS[index % 7]})
    return reports.write_rows(table, rows)


def _write_text_encoder(folder: Path, tiny: bool) -> None:
    from transformers import AutoModel, MPNetConfig, logging

    logging.disable_progress_bar()
    if tiny:
        terms.write_base(folder)
    else:
        config = MPNetConfig(max_position_embeddings=514, layer_norm_eps=1e-5)
        AutoModel.from_config(config).save_pretrained(folder)
        terms.write_vocabulary(folder)
