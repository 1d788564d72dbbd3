"""`medloom train`"""

import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from medloom.commands import resuming
from medloom.commands.configuration import Request, as_sources
from medloom.commands.training_config import configure
from medloom.core import ranks
from medloom.core.console import warn
from medloom.core.errors import UserError, counted
from medloom.core.layout import Layout, layouts_for
from medloom.core.results import Result
from medloom.core.settings import Tree
from medloom.engine.launch import launch, require_same_call
from medloom.io.files import PathLike, absolute, pretty_path
from medloom.io.model_folder import ModelFolder
from medloom.io.run_folder import RunFolder
from medloom.methods.settings import RunConfig


@dataclass(frozen=True)
class TrainResult(Result):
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
            f"Model:  {pretty_path(self.model)}\nReport: {pretty_path(self.report)}"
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
    fold: str | None = None,
    devices: int | None = None,
    nodes: int | None = None,
    save_every: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    set: Mapping[str, Any] | None = None,
) -> TrainResult:
    """Train a recipe, by name or as a YAML file, into the run folder `out`.

    Called again, it goes on from the last checkpoint. `set` takes any setting by its dotted key,
    as in `{"optimizer.lr": 1e-3}`. An argument left as None keeps the recipe's value.
    `fold`, such as "2/5", holds out that part of the patients for cross-validation.
    `devices` are those of each node. Under `torchrun` or `srun`, both follow from the launcher.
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
        "data.fold": fold,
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
    asked_devices = config.devices if "devices" in request.chosen else None
    last = run_training(config, init_model, run, started, asked_devices, nodes)
    metrics = {
        name: value for name, value in last.items() if name == "loss" or name.startswith("val_")
    }
    return TrainResult(run.path, run.model, run.report, last["step"], metrics)


def run_training(
    config: RunConfig,
    init: ModelFolder | None,
    run: RunFolder,
    started: float,
    devices: int | None,
    nodes: int | None = None,
) -> Tree:
    """Returns the last line of the run's metrics."""
    # Before the lock is put in a foreign folder, and before any process is started.
    _with_saved(config, run)
    layouts = _layouts_with_samples(config, layouts_for(devices, nodes))
    config = config.changed({"devices": layouts[0].devices})
    return launch(partial(_in_each_process, config, init, run, started), layouts, config.device)


def _in_each_process(
    config: RunConfig, init: ModelFolder | None, run: RunFolder, started: float
) -> Tree:
    require_same_call(run.path, config.tree())
    with run.locked() if ranks.is_first() else nullcontext():
        config, saved = ranks.on_first(partial(_with_saved, config, run))
        # Imported only now, so that a mistake in the settings is told before torch has loaded.
        from medloom.commands.training_plan import plan_and_run

        plan_and_run(config, saved, init, run, started)
        return ranks.on_first(lambda: run.read_metrics()[-1])


def _with_saved(config: RunConfig, run: RunFolder) -> tuple[RunConfig, RunConfig | None]:
    if saved := resuming.saved_config(run, config):
        config = resuming.keep_measured(config, saved)
        resuming.refuse_other_settings(run, config, saved)
    return config, saved


def _layouts_with_samples(config: RunConfig, layouts: list[Layout]) -> list[Layout]:
    held = {key: size.whole // size.passes for key, size in config.batches().items()}
    limit, asked = min(held, key=held.__getitem__), layouts[0].world_size
    if held[limit] >= asked:
        return layouts
    fault = (
        f"there are samples for only {held[limit]} of {asked} devices at a time. "
        f"Raise {limit} to use them all."
    )
    if layouts[0].address:  # a launcher's processes cannot be sent away
        raise UserError(fault)
    warn(fault)
    return layouts_for(held[limit], nodes=1)


def _run_path(recipe: PathLike, out: PathLike | None) -> Path:
    if out is not None:
        return absolute(out)
    beside = RunFolder(absolute(recipe).parent)
    if beside.config != absolute(recipe):
        raise UserError("the run has no folder. Name one with --out, as in --out runs/first.")
    return beside.path
