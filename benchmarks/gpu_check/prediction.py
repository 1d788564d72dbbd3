"""Trains a model briefly, and segments whole CT scans with `medloom predict`."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from gpu_check.commands import Command, fixed_length, train_words
from gpu_check.jobs import Context
from gpu_check.recipes import starting_settings
from gpu_check.results import Result, require
from gpu_check.scans import NAMES, Grid, phantom, write_scans
from gpu_check.training import MIN_DICE
from medloom.io.run_folder import RunFolder

from support.phantoms import save, voxels_of

STRUCTURES, SCANS, PROMPTS = 4, 2, 32
DICE_TOLERANCE = 0.1
"""Validation scores other scans, and on the coarser grid that the network sees."""

GRIDS = Grid((20, 16, 12), (4, 4, 6)), Grid((512, 512, 300), (0.8, 0.8, 1))
"""For a CPU and for a GPU. Training scans have the same grid, and so the same partial volumes."""
FULL: dict[str, dict[str, Any]] = {
    # This is the network that ten minutes on a GPU get.
    "segment": fixed_length(500)
    | {"core_minutes": 3000, "crop": [128, 128, 96], "batch_size": 2}
    | {"preparation.spacing_mm": [1.6, 1.6, 2]},
    "sat-small": fixed_length(1500),
    "sat-nano": fixed_length(1) | {"batch_size": 1},
}
_LEARNS = {"workers": 0, "optimizer.lr": 1e-2}
TINY: dict[str, dict[str, Any]] = {
    "segment": fixed_length(80) | _LEARNS | {"batch_size": 2},
    "sat-small": fixed_length(200) | _LEARNS,
    "sat-nano": fixed_length(1) | _LEARNS | {"preparation.spacing_mm": [4, 4, 6]},
}
UNTRAINED = "sat-nano"
"""It is too large to train here, so it shows only the cost of prediction, with many prompts."""


def check(context: Context, recipe: str, result: Result) -> None:
    grid = GRIDS[context.on_gpu]
    data = write_scans(context.scratch / "scans", grid, STRUCTURES, train=6, val=2)
    run, out = RunFolder(context.scratch / recipe), context.scratch / f"{recipe}-masks"
    settings = starting_settings(context, recipe) | (FULL if context.on_gpu else TINY)[recipe]
    Command(context, f"{recipe}, train", train_words(recipe, [data], run.path, settings)).wait()

    truths = _whole_scans(context)
    words = ["predict", run.model, *truths, "--out", out, "--device", context.hardware.device]
    if recipe.startswith("sat"):
        prompts = NAMES[: PROMPTS if recipe == UNTRAINED else STRUCTURES]
        words += ["--modality", "ct", *(f"--prompt={prompt}" for prompt in prompts)]
    seen = Command(context, f"{recipe}, predict", words).wait()
    result.metrics |= {"size": " × ".join(map(str, grid.shape)), "scan_s": seen.seconds / SCANS}
    if context.on_gpu:
        result.metrics["peak_gb"] = seen.peak_gb
        require(seen.peak_gb, "the prediction did not use the GPU")

    for scan in truths:
        mask = nib.load(out / scan.name)
        is_aligned = mask.shape == grid.shape and np.allclose(mask.affine, grid.affine, atol=1e-4)
        require(is_aligned, f"the mask of {scan.name} is not on the scan's grid")
    if recipe == UNTRAINED:
        return
    names = json.loads((out / "labels.json").read_text())
    require([*names.values()] == NAMES[:STRUCTURES], f"the masks have the labels {names}")
    dice = min(_mean_dice(voxels_of(out / scan.name), truth) for scan, truth in truths.items())
    val_dice = run.read_metrics()[-1]["val_dice"]
    result.metrics |= {"dice": dice, "val_dice": val_dice}
    require(val_dice >= MIN_DICE, f"the model's validation Dice is under {MIN_DICE}")
    require(dice >= val_dice - DICE_TOLERANCE, "a whole CT's Dice is far below that of validation")


@cache
def _whole_scans(context: Context) -> dict[Path, np.ndarray]:
    """Writes compressed scans, as users have them, and returns the label map of each."""
    grid = GRIDS[context.on_gpu]
    truths = {}
    for index in range(SCANS):
        image, mask = phantom(grid, STRUCTURES, seed=100 + index)
        truths[save(context.scratch / f"whole/ct{index}.nii.gz", image, grid.affine)] = mask
    return truths


def _mean_dice(predicted: np.ndarray, truth: np.ndarray) -> float:
    pairs = ((predicted == label, truth == label) for label in range(1, STRUCTURES + 1))
    return float(np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs]))
