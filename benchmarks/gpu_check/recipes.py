"""Starts a published recipe as a user does, stops it with SIGTERM halfway, and resumes it."""

import math
import shutil
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import medloom
from gpu_check.commands import Command, Probe, fixed_length, train_words
from gpu_check.jobs import Context, Job
from gpu_check.results import MOSTLY_BUSY, Result, Target, require
from gpu_check.scans import Grid, write_scans
from medloom.io.files import read_yaml
from medloom.io.run_folder import RunFolder

from steps.made_up import base_model, write_images
from support.phantoms import TINY
from support.terms import write_terms

STEPS = {
    **dict.fromkeys(("segment", "hyspark"), 20),
    **dict.fromkeys(("hyspark-finetune", "ace-lora", "byol", "simsiam", "classify"), 80),
    **{"sat-nano": 6, "sat-knowledge": 8, "sat-pro": 4},
}
"""The length on a GPU. A fast recipe runs long enough to use up what its loader has prefetched."""
FOR_IMAGES = ("ace-lora", "byol", "simsiam", "classify")
CHOSEN = ("batch_size", "micro_batch_size", "recompute")


def check(context: Context, recipe: str, result: Result) -> None:
    steps = STEPS[recipe] if context.on_gpu else 4
    stop, run = steps // 2, RunFolder(context.scratch / recipe)
    data = synthetic_data(recipe, context.scratch, full_size=context.on_gpu)
    settings = starting_settings(context, recipe) | fixed_length(steps)
    words = train_words(recipe, data, run.path, settings)
    dry_run = partial(_predicted_gb, recipe, data, settings)
    try:
        with closing(Job(context, f"{recipe}, dry run", dry_run)) as plan:
            first = Command(context, f"{recipe}, start", words, Probe(stop, stops=True)).wait(1)
            require(first.last_state, f"it ended before step {stop}: see the log")
            config = read_yaml(run.config)
            result.metrics |= {key: str(config[key]) for key in CHOSEN}
            probe = Probe(steps, profiled_steps=min(16, steps - stop - 1))
            second = Command(context, f"{recipe}, resume", words, probe).wait()
            result.metrics |= {"workers": second.workers, "step_s": second.step_s}
            result.metrics["busy"] = second.busy
            if context.on_gpu:
                result.metrics["peak_gb"] = max(first.step_peak_gb, second.step_peak_gb)
            result.metrics["predicted_gb"] = predicted_gb = plan.result()
        lines, is_finished = run.read_metrics(), run.finished
    finally:
        shutil.rmtree(run.path, ignore_errors=True)  # checkpoints take several GB

    require(second.device == context.hardware.device.type, f"it trained on {second.device}")
    require(second.first_step == stop + 1, f"it resumed at {second.first_step}, not {stop + 1}")
    norms = zip(first.last_state, second.first_state, strict=True)
    require(
        all(math.isclose(*pair, rel_tol=1e-10) for pair in norms),
        "the resumed weights or optimiser state are not those at the stop",
    )
    require(second.last_state[0] != second.first_state[0], "the weights did not change")
    # The log leaves out a value that is not finite.
    logged = [line["step"] for line in lines if "loss" in line]
    require(logged == [*range(1, steps + 1)], f"the steps with a finite loss are {logged}")
    require(is_finished, "the run has no model or no report")
    require(predicted_gb, "the dry run predicts no memory")
    if context.on_gpu:
        result.targets["busy"] = MOSTLY_BUSY
        # A plan leaves about this margin, so a larger error may run out of memory.
        result.targets["peak_gb"] = Target(1.15 * predicted_gb + 1, is_upper=True)


def starting_settings(context: Context, recipe: str) -> dict[str, Any]:
    """On a GPU, only the base model differs from the recipe: it has random weights."""
    base = base_model(recipe, context.scratch, tiny=not context.on_gpu)
    sizes = {} if context.on_gpu else TINY[recipe] | {"workers": 1}
    return sizes | base | {"device": str(context.hardware.device)}


def synthetic_data(recipe: str, folder: Path, full_size: bool) -> list[Path]:
    if recipe in FOR_IMAGES:
        train, val = (512, 64) if full_size else (14, 14)
        return [write_images(folder / "images", train, val)]
    if full_size:
        grid, structures = Grid((256, 256, 100), (1.5, 1.5, 3)), 32
    else:
        grid, structures = Grid((20, 16, 12), (1.5, 1.5, 3)), 2
    scans = write_scans(folder / "scans", grid, structures, train=4, val=1)
    return [scans, write_terms(folder / "terms")] if recipe == "sat-knowledge" else [scans]


def _predicted_gb(recipe: str, data: list[Path], settings: dict[str, Any]) -> float | None:
    plan = medloom.train(recipe, data, set=settings, dry_run=True)
    print(plan)
    return plan.memory_gb
