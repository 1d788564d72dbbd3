"""Settling every `auto` of a run, from the machine and the data, and starting its processes."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from medloom.commands import resuming
from medloom.commands.training_cases import TrainingCases, select_cases
from medloom.commands.training_job import TrainingJob
from medloom.commands.wording import sides
from medloom.core.console import note, warn
from medloom.core.settings import resolved
from medloom.core.version import __version__
from medloom.data.fingerprint import fit_preparation
from medloom.data.prepared import prepare_cases
from medloom.data.settings import ModalitySettings, Window
from medloom.engine.batches import passes_of_step
from medloom.engine.hardware import Hardware
from medloom.engine.launch import launch
from medloom.engine.length import fixed_length
from medloom.io.files import shown
from medloom.io.model_folder import ModelFolder
from medloom.io.run_folder import RunFolder
from medloom.methods import registry
from medloom.methods.settings import RunConfig
from medloom.methods.training import Training, TrainingData

MOST_WORKERS = 8


def plan_and_run(
    config: RunConfig,
    saved: RunConfig | None,
    init: ModelFolder | None,
    run: RunFolder,
    started: float,
) -> None:
    """`saved` is the settings of the run that is already in the folder, if there is one."""
    hardware = Hardware.choose(config, config.devices)
    config = _fit_to_machine(config, hardware)

    kind = registry.training_class(config.method)
    cases = select_cases(config.data, kind.task == "masks", init.info.channel_names if init else ())
    versions = {"medloom": __version__, "torch": str(torch.__version__)}
    inputs = {"data": cases.digest(), "init": init and init.digest(), "versions": versions}
    resuming.refuse_other_inputs(run, inputs)

    training = _fit_to_data(kind, config, cases, init)
    config = training.config
    if config.steps or config.epochs:
        config = config.changed(fixed_length(training, config))
    if saved:
        resuming.refuse_other_settings(run, config, saved)
    if run.finished:
        return note(f"{shown(run.path)} is already finished; nothing was changed.")

    _announce(config, cases)
    _try_network(training, len(passes_of_step(config)))
    job = TrainingJob(training, config, hardware, run, inputs, cases.split_rows, started)
    launch(job, config.devices, hardware.device)


def _fit_to_machine(config: RunConfig, hardware: Hardware) -> RunConfig:
    devices = min(config.devices, *map(len, passes_of_step(config)))
    if devices < config.devices:
        limit = "micro_batch_size" if config.micro_batch_size else "--batch-size"
        warn(
            f"there are samples for only {devices} of {config.devices} devices at a time. "
            f"Raise {limit} to use them all."
        )
    workers = min(MOST_WORKERS, (os.cpu_count() or 1) // devices)
    auto = {
        "threads": torch.get_num_threads(),
        "workers": workers if hardware.device.type == "cuda" else 0,
    }
    return config.changed(
        {"device": str(hardware.device), "precision": hardware.precision, "devices": devices}
        | {key: value for key, value in auto.items() if getattr(config, key) == "auto"}
    )


def _fit_to_data(
    kind: type[Training[Any]], config: RunConfig, cases: TrainingCases, init: ModelFolder | None
) -> Training[Any]:
    preparation = fit_preparation(config.preparation, [case.facts for case in cases.train])
    for name in sorted(config.preparation.modalities.keys() - preparation.modalities.keys()):
        note(f"No training scan is {name}, so the preparation for {name} is not used.")
    train, val = (prepare_cases(part, preparation) for part in (cases.train, cases.val))
    fitted = config.model_copy(update={"preparation": preparation})
    return kind(fitted, TrainingData(train, val, cases.labels), init)


def _try_network(training: Training[Any], passes: int) -> None:
    """Builds it once here, so that what there is to say of it is said once, and early."""
    with torch.random.fork_rng([]):
        network, loaded = training.first_network()
    weights = sum(weight.numel() for weight in network.parameters())
    note(f"  network: {type(network).__name__}, {weights:,} weights")
    if loaded:
        note(loaded)
    if passes > 1 and any(isinstance(part, _BatchNorm) for part in network.modules()):
        warn(f"batch norm sees only a micro-batch, 1/{passes} of the batch; the result differs.")


def _announce(config: RunConfig, cases: TrainingCases) -> None:
    note(f"{config.recipe} on {config.devices} × {config.device}, in {config.precision}")
    lines: Mapping[str, str] = {
        "cases": f"{len(cases.train):,} train, {len(cases.val):,} val",
        "labels": ", ".join(cases.labels.values()),
        **{name: _described(own) for name, own in config.preparation.modalities.items()},
        "crop": sides(resolved(config.crop)),
    }
    note("\n".join(f"  {name}: {text}" for name, text in lines.items() if text))


def _described(modality: ModalitySettings) -> str:
    spacing, window = sides(resolved(modality.spacing_mm)), modality.intensity
    if isinstance(window, Window):
        return f"{spacing} mm, clipped to {window.low:g}..{window.high:g}"
    return f"{spacing} mm, each scan standardised"
