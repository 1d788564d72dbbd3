"""Trains in mixed precision on the device, and compares the Dice with that of fp32 on the CPU.

The CPU takes the same steps at the same time, so the reference holds for any data and any release.
"""

from functools import cache
from pathlib import Path
from typing import Any

import torch

from gpu_check.commands import Command, Probe, fixed_length, train_words
from gpu_check.jobs import Context
from gpu_check.results import Result, require
from gpu_check.scans import Grid, write_scans
from medloom.io.files import read_yaml
from medloom.io.run_folder import RunFolder

MIN_DICE = 0.5
"""Two models that have learned nothing would agree too."""
PLANNED = ("crop", "batch_size", "preparation", "unet", "augment", "optimizer")

FULL = fixed_length(1000) | {"device_memory_gb": 8}  # with a GPU's memory, the plan would differ
TINY = fixed_length(80) | {"device_memory_gb": 8, "data.train_cases": 12, "validation_cases": 6}
TINY |= {"preparation.max_voxels": 3000, "preparation.max_excess": 1, "crop_voxels": 3000}
TINY |= {"unet.widths": [8, 16], "batch_size": 2, "optimizer.lr": 1e-2, "workers": 1}
TINY |= {"find_orientation": False, "any_orientation": False}


def check(context: Context, precision: str, result: Result) -> None:
    reference, reference_run = _reference(context)
    settings = {"device": str(context.hardware.device), "precision": precision}
    command, run = _train(context, precision, settings)
    seen = command.wait()
    dice = run.read_metrics()[-1].get("val_dice")
    result.metrics |= {"dice": dice, "workers": seen.workers, "command_s": seen.seconds}
    result.metrics |= {"step_s": seen.step_s, "busy": seen.busy}
    result.metrics["cpu_command_s"] = reference.wait().seconds
    result.metrics["cpu_dice"] = cpu_dice = reference_run.read_metrics()[-1].get("val_dice")

    used, wanted = (seen.device, seen.precision), (context.hardware.device.type, precision)
    require(used == wanted, f"it trained with {used}, not {wanted}")
    require(seen.workers, "no data loader worker ran; /dev/shm may be too small")
    plan, cpu_plan = (read_yaml(folder.config) for folder in (run, reference_run))
    different = [key for key in PLANNED if plan[key] != cpu_plan[key]]
    require(not different, f"the CPU's run has another {', '.join(different)}")
    require(None not in (dice, cpu_dice), "a run has no validation Dice")
    require(cpu_dice >= MIN_DICE, f"the CPU's Dice is under {MIN_DICE}, too low to compare with")
    tolerance = 0.02 if context.on_gpu else 0.05  # a shorter run varies more
    require(abs(dice - cpu_dice) <= tolerance, f"the Dice is over {tolerance} from the CPU's")


@cache
def _reference(context: Context) -> tuple[Command, RunFolder]:
    # The other half of the cores is left to the GPU's data loader workers.
    threads = max(1, min(8, torch.get_num_threads() // 2))
    settings = {"device": "cpu", "precision": "fp32", "workers": 0, "threads": threads}
    return _train(context, "reference", settings)


def _train(context: Context, name: str, settings: dict[str, Any]) -> tuple[Command, RunFolder]:
    settings, run = (FULL if context.on_gpu else TINY) | settings, context.scratch / name
    words = train_words("segment-small", [context.data or _phantoms(context)], run, settings)
    probe = Probe(settings["steps"], profiled_steps=16)
    return Command(context, f"train/{name}", words, probe), RunFolder(run)


def _phantoms(context: Context) -> Path:
    grid = Grid((64, 56, 40), (4, 4, 6)) if context.on_gpu else Grid((20, 16, 12), (4, 4, 6))
    return write_scans(context.scratch / "scans", grid, structures=2, train=12, val=4)
