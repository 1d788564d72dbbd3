"""`medloom train`"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from medloom.commands import resuming
from medloom.commands.configuration import Request, as_sources
from medloom.commands.training_config import configure
from medloom.core.errors import UserError, counted
from medloom.io.files import PathLike, absolute, shown
from medloom.io.model_folder import ModelFolder
from medloom.io.run_folder import RunFolder
from medloom.methods.settings import RunConfig


@dataclass(frozen=True)
class TrainResult:
    run: Path
    model: Path
    report: Path
    steps: int
    metrics: dict[str, float]
    """The last step's loss and validation scores."""

    def __str__(self) -> str:
        scores = "".join(
            f", {name} {value:.3f}" for name, value in self.metrics.items() if "/" not in name
        )
        return (
            f"Trained for {counted(self.steps, 'step')}{scores}\n"
            f"Model:  {shown(self.model)}\nReport: {shown(self.report)}"
        )


def train(
    recipe: PathLike,
    data: PathLike | Sequence[PathLike] | None = None,
    out: PathLike | None = None,
    *,
    init: PathLike | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    devices: int | None = None,
    save_every: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    set: Mapping[str, Any] | None = None,
) -> TrainResult:
    """Train a recipe, by name or as a YAML file, into the run folder `out`.

    Called again, it goes on from the last checkpoint. `set` takes any setting by its dotted key,
    as in `{"optimizer.lr": 1e-3}`. An argument left as None keeps the recipe's value.
    """
    started = time.time()
    flags = {
        "data.sources": list(as_sources(data)) if data else None,
        "init": init and str(init),
        "steps": steps,
        "epochs": epochs,
        "minutes": minutes,
        "batch_size": batch_size,
        "seed": seed,
        "devices": devices,
        "save_every": save_every,
        "device": device,
        "precision": precision,
    }
    request = Request.read(
        recipe, {**(set or {}), **{key: value for key, value in flags.items() if value is not None}}
    )
    config, init_model = configure(request)
    run = RunFolder(_run_path(recipe, out))
    run_training(config, init_model, run, started)
    last = run.read_metrics()[-1]
    metrics = {
        name: value for name, value in last.items() if name == "loss" or name.startswith("val_")
    }
    return TrainResult(run.path, run.model, run.report, last["step"], metrics)


def run_training(
    config: RunConfig, init: ModelFolder | None, run: RunFolder, started: float
) -> None:
    resuming.saved_config(run, config)  # refuses a foreign folder before the lock is put in it
    with run.locked():
        if saved := resuming.saved_config(run, config):
            config = resuming.keep_measured(config, saved)
            resuming.refuse_other_settings(run, config, saved)
        # Imported only now, so that a mistake in the settings is told before torch has loaded.
        from medloom.commands.training_plan import plan_and_run

        plan_and_run(config, saved, init, run, started)


def _run_path(recipe: PathLike, out: PathLike | None) -> Path:
    if out is not None:
        return absolute(out)
    beside = RunFolder(absolute(recipe).parent)
    if beside.config != absolute(recipe):
        raise UserError("the run has no folder. Name one with --out, as in --out runs/first.")
    return beside.path
