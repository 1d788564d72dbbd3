"""Starting or resuming a run: its processes, and the checks and choices before the first step."""

import os
import platform
import sys
from collections.abc import Collection
from contextlib import nullcontext
from functools import partial
from importlib import metadata
from typing import Any

import torch

from medloom.core import ranks
from medloom.core.console import note, warn
from medloom.core.errors import UserError
from medloom.core.layout import Layout, layouts_for
from medloom.core.settings import Tree, flatten, resolved
from medloom.core.version import __version__
from medloom.data.preprocessing.registry import preprocessor_of
from medloom.engine.batches import micro_batch_indices
from medloom.engine.failures import explaining_failures
from medloom.engine.hardware import Hardware
from medloom.engine.launch import launch, require_same_call
from medloom.engine.length import fixed_length
from medloom.io.files import pretty_path
from medloom.io.model_folder import ModelFolder
from medloom.io.run_folder import RunFolder
from medloom.methods.base import Training
from medloom.methods.settings import RunConfig
from medloom.networks.pretrained import open_model_folder
from medloom.training.cases import build_training, fit_preprocessor, select_training_cases
from medloom.training.config import configure
from medloom.training.job import TrainingJob
from medloom.training.request import Request
from medloom.training.resume import (
    refuse_other_inputs,
    refuse_other_settings,
    resumed_config,
    saved_config,
)

MAX_WORKERS = 8
LIBRARIES = ("torch", "numpy", "timm", "transformers")
"""Their versions may change a run's numbers, so the run records them."""


def settings_for(request: Request, run: RunFolder) -> tuple[RunConfig, ModelFolder | None]:
    """Returns the settings of a new or resumed run, and the model that it starts from."""
    saved = saved_config(run, request.recipe["recipe"], request.method.config)
    if saved is None:
        return configure(request)
    config = resumed_config(run, saved, request.typed)
    if config.init:
        return config, open_model_folder(config.init)
    return config, request.method.training.open_base(config)


def run_training(
    config: RunConfig,
    init: ModelFolder | None,
    run: RunFolder,
    started: float,
    devices: int | None,
    nodes: int | None = None,
    auto_keys: Collection[str] = (),
) -> Tree:
    """Trains in as many processes as were asked for, and returns the last line of the metrics."""
    layouts = _layouts_with_samples(config, layouts_for(devices, nodes))
    config = config.changed({"devices": layouts[0].devices})
    still_auto = (key for key, value in flatten(config.tree()).items() if value == "auto")
    work = partial(_in_each_process, config, init, run, started, sorted({*auto_keys, *still_auto}))
    return launch(work, layouts, config.device)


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


def _in_each_process(
    config: RunConfig, init: ModelFolder | None, run: RunFolder, started: float, auto: list[str]
) -> Tree:
    require_same_call(run.path, config.tree())
    with run.locked() if ranks.is_first() else nullcontext():
        # Read again under the lock, since another command may have begun a run in the meantime.
        if saved := ranks.on_first(partial(saved_config, run, config.recipe, type(config))):
            config = resumed_config(run, saved, config.tree())
        _plan_and_run(config, saved, init, run, started, auto)
        return ranks.on_first(lambda: run.read_metrics()[-1])


def _plan_and_run(
    config: RunConfig,
    saved: RunConfig | None,
    init: ModelFolder | None,
    run: RunFolder,
    started: float,
    auto_keys: list[str],
) -> None:
    hardware = Hardware.choose(config)
    config = ranks.on_first(lambda: _fit_to_machine(config, hardware))
    hardware = Hardware(hardware.device, resolved(config.precision)).for_this_rank()
    cases = select_training_cases(config, init)
    versions = {"medloom": __version__, "python": platform.python_version()}
    versions |= {library: metadata.version(library) for library in LIBRARIES}
    inputs: Tree = {"data": cases.digest(), "init": init and init.digest(), "versions": versions}
    ranks.require_same(inputs, "the nodes see different data, models or versions of medloom.")
    inputs |= {"cases": cases.digests_by_name(), "auto": auto_keys}
    refuse_other_inputs(run, inputs)
    config, cases = fit_preprocessor(config, cases, init)
    if saved:  # before the cases are preprocessed, which may take long
        refuse_other_settings(run, config, saved)
    training = build_training(config, cases, init)
    config = training.config
    if config.steps or config.epochs:
        config = config.changed(fixed_length(training, config))
    if saved:
        refuse_other_settings(run, config, saved)
    if ranks.on_first(lambda: run.finished):
        return note(f"{pretty_path(run.path)} is already finished; nothing was changed.")
    note(f"{config.recipe} on {ranks.world_size()} × {config.device}, in {config.precision}")
    if saved:
        note(f"  settings: those saved in {pretty_path(run.config)}")
    note("\n".join(f"  {name}: {text}" for name, text in _summary(training).items()))
    _try_network(training)
    with explaining_failures(run.path):
        TrainingJob(training, config, hardware, run, inputs, cases.split_rows, started)()


def _fit_to_machine(config: RunConfig, hardware: Hardware) -> RunConfig:
    cores = os.cpu_count() or 1
    threads = min(cores, torch.get_num_threads() * config.devices)
    # A scheduler may grant only some of the machine's cores.
    granted = len(os.sched_getaffinity(0)) if sys.platform == "linux" else cores
    workers = min(MAX_WORKERS, granted, cores // config.devices)
    auto = {"threads": threads, "workers": workers if hardware.device.type == "cuda" else 0}
    return config.changed(
        {"device": str(hardware.device), "precision": hardware.precision}
        | {key: value for key, value in auto.items() if getattr(config, key) == "auto"}
    )


def _summary(training: Training[Any, Any]) -> dict[str, str]:
    data = training.data
    if not data.train:
        return training.describe()
    return (
        {"cases": f"{len(data.train):,} train, {len(data.val):,} val"}
        | training.task.target.summary(data, training.info)
        | preprocessor_of(training.info).summary()
        | training.describe()
    )


def _try_network(training: Training[Any, Any]) -> None:
    """Builds the network once, so that any message about it comes once, and early."""
    with torch.random.fork_rng([]):
        network, loaded = training.first_network()
    model = training.as_model(network)
    count = sum(weight.numel() for weight in network.parameters())
    note(f"  network: {model.encoder}, {count:,} parameters")
    model.encoder.check_input((model.preprocessor.channels, *model.input_shape))
    if loaded:
        note(loaded)
    if not training.uses_batch_norm(network):
        return
    micro_batches = micro_batch_indices(training.config.batch)
    if training.data.dimensions == 2 and min(map(len, micro_batches)) < 2:
        raise UserError(
            "batch norm needs two images at a time, but a micro-batch would hold one. "
            "Raise --batch-size, or micro_batch_size."
        )
    if len(micro_batches) > 1:
        warn(
            f"batch norm sees only a micro-batch, 1/{len(micro_batches)} of the batch, "
            "so gradient accumulation changes the result."
        )
