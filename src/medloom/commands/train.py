"""`medloom train`"""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from medloom.commands import resuming
from medloom.commands.configuration import Request, as_sources
from medloom.commands.wording import sides
from medloom.core.console import note, warn
from medloom.core.errors import UserError, counted
from medloom.core.settings import Tree, resolved
from medloom.data.settings import Window
from medloom.io.files import PathLike, absolute, shown
from medloom.io.model_folder import ModelFolder
from medloom.io.run_folder import RunFolder
from medloom.methods import registry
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
        return f"Trained for {counted(self.steps, 'step')}{scores}\nModel:  {shown(self.model)}\nReport: {shown(self.report)}"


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
    config, init_model = _with_init(request)
    run = RunFolder(_run_path(recipe, out))
    resuming.saved_config(run, config)  # refuses a foreign folder before the lock is put in it
    with run.locked():
        _run(config, init_model, run, started)
    last = run.read_metrics()[-1]
    metrics = {
        name: value for name, value in last.items() if name == "loss" or name.startswith("val_")
    }
    return TrainResult(run.path, run.model, run.report, last["step"], metrics)


def _run_path(recipe: PathLike, out: PathLike | None) -> Path:
    if out is not None:
        return absolute(out)
    beside = RunFolder(absolute(recipe).parent)
    if beside.config != absolute(recipe):
        raise UserError("the run has no folder. Name one with --out, as in --out runs/first.")
    return beside.path


def _with_init(request: Request) -> tuple[RunConfig, ModelFolder | None]:
    init = request.chosen.get("init")
    if init in (None, "null", "~", ""):
        config, model = request.config(), None
    else:
        model = ModelFolder.open(str(init))
        network = registry.training_class(request.recipe["method"]).network_settings(model)
        seen = {"preparation": {"modalities": model.info.settings["preparation"]["modalities"]}}
        config = request.config(network, seen).changed({"init": str(absolute(str(init)))})
    return config.changed({"data": {"sources": as_sources(config.data.sources)}}), model


def _run(config: RunConfig, init: ModelFolder | None, run: RunFolder, started: float) -> None:
    if saved := resuming.saved_config(run, config):
        config = resuming.keep_measured(config, saved)
        resuming.refuse_other_settings(run, config, saved)

    # Imported only now, so that a mistake in the settings is told before torch has loaded.
    import torch

    from medloom.commands.training_cases import select_cases
    from medloom.commands.training_job import TrainingJob
    from medloom.core.version import __version__
    from medloom.data.fingerprint import fit_preparation
    from medloom.data.prepared import prepare_cases
    from medloom.engine.batches import micro_batches
    from medloom.engine.hardware import Hardware
    from medloom.engine.launch import launch
    from medloom.engine.length import fixed_length
    from medloom.methods.training import TrainingData

    hardware = Hardware.choose(config, config.devices)
    config = config.changed(
        _share_machine(config, str(hardware.device), torch.get_num_threads())
        | {"precision": hardware.precision}
    )
    passes = len(micro_batches(config.batch_size, config.micro_batch_size, config.devices))

    kind = registry.training_class(config.method)
    cases = select_cases(config.data, needs_masks=kind.task == "masks")
    versions = {"medloom": __version__, "torch": str(torch.__version__)}
    inputs = {"data": cases.digest(), "init": init and init.digest(), "versions": versions}
    resuming.refuse_other_inputs(run, inputs)

    preparation = fit_preparation(config.preparation, [case.facts for case in cases.train])
    data = TrainingData(
        prepare_cases(cases.train, preparation), prepare_cases(cases.val, preparation), cases.labels
    )
    training = kind(config.model_copy(update={"preparation": preparation}), data, init)
    config = training.config
    if config.steps or config.epochs:
        config = config.changed(fixed_length(training, config))
    if saved:
        resuming.refuse_other_settings(run, config, saved)
    if run.finished:
        return note(f"{shown(run.path)} is already finished; nothing was changed.")

    _announce(config, len(data.train), len(data.val), list(cases.labels.values()))
    with torch.random.fork_rng([]):
        network, loaded = training.first_network()
    if loaded:
        note(loaded)
    if passes > 1 and any(
        isinstance(part, torch.nn.modules.batchnorm._BatchNorm) for part in network.modules()
    ):
        warn(
            f"batch norm sees only a micro-batch, 1/{passes} of the batch, which changes the result."
        )
    del network
    job = TrainingJob(training, config, hardware, run, inputs, cases.split_rows, started)
    launch(job, config.devices, hardware.device)


def _share_machine(config: RunConfig, device: str, threads: int) -> Tree:
    devices = min(config.devices, config.batch_size)
    if devices < config.devices:
        warn(
            f"a batch of {config.batch_size} keeps only {devices} of {config.devices} devices busy. Raise --batch-size to use all."
        )
    workers = min(8, (os.cpu_count() or 1) // devices) if device.startswith("cuda") else 0
    auto = {
        key: value
        for key, value in {"threads": threads, "workers": workers}.items()
        if getattr(config, key) == "auto"
    }
    return {"device": device, "devices": devices, **auto}


def _announce(config: RunConfig, train_size: int, val_size: int, labels: Sequence[str]) -> None:
    note(
        f"{config.recipe} on {config.devices} × {config.device} in {config.precision}: {train_size:,} train and {val_size:,} validation cases."
    )
    for name, modality in config.preparation.modalities.items():
        intensity = modality.intensity
        values = (
            f"clipped to {intensity.low:g}..{intensity.high:g}"
            if isinstance(intensity, Window)
            else "z-scored by scan"
        )
        note(f"  {name}: {sides(resolved(modality.spacing_mm))} mm, {values}")
    network = getattr(config, "network", None)
    note(f"  crop: {sides(resolved(config.crop))}" + (f"\n  network: {network}" if network else ""))
    if labels:
        note(f"  labels: {', '.join(labels)}")
