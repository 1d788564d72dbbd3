"""Settling every `auto` of a run, from the machine and the data, and starting it."""

import os
import platform
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import torch

from medloom.commands import resuming
from medloom.commands.training_cases import select_cases
from medloom.commands.training_data import described, fit_to_data
from medloom.commands.training_job import TrainingJob
from medloom.core import ranks
from medloom.core.console import note, warn
from medloom.core.errors import UserError
from medloom.core.settings import Tree, resolved
from medloom.core.version import __version__
from medloom.engine.batches import micro_batch_indices
from medloom.engine.failures import explaining_failures
from medloom.engine.hardware import Hardware
from medloom.engine.length import fixed_length
from medloom.io.files import pretty_path
from medloom.io.model_folder import ModelFolder
from medloom.io.run_folder import RunFolder
from medloom.io.volume import Array
from medloom.methods.settings import RunConfig
from medloom.methods.training import Training
from medloom.networks.encoders.timm import try_size

MOST_WORKERS = 8
LIBRARIES = ("torch", "numpy", "timm", "transformers")
"""Those whose version may change a run's numbers."""


def plan_and_run(
    config: RunConfig,
    saved: RunConfig | None,
    init: ModelFolder | None,
    run: RunFolder,
    started: float,
) -> None:
    """`saved` is the settings of the run that is already in the folder, if there is one."""
    hardware = Hardware.choose(config)
    config = ranks.on_first(lambda: _fit_to_machine(config, hardware))
    hardware = Hardware(hardware.device, resolved(config.precision)).for_this_rank()

    cases = select_cases(config, init.info if init else None)
    versions = {"medloom": __version__, "python": platform.python_version()}
    versions |= {own: metadata.version(own) for own in LIBRARIES}
    inputs: Tree = {"data": cases.digest(), "init": init and init.digest(), "versions": versions}
    ranks.require_same(inputs, "the nodes see different data, models or versions of medloom.")
    inputs["cases"] = cases.digests_by_name()
    resuming.refuse_other_inputs(run, inputs)

    training = fit_to_data(config, cases, init)
    config = training.config
    if config.steps or config.epochs:
        config = config.changed(fixed_length(training, config))
    if saved:
        resuming.refuse_other_settings(run, config, saved)
    if ranks.on_first(lambda: run.finished):
        return note(f"{pretty_path(run.path)} is already finished; nothing was changed.")

    note(f"{config.recipe} on {ranks.world_size()} × {config.device}, in {config.precision}")
    note("\n".join(f"  {name}: {text}" for name, text in described(training).items()))
    _try_network(training, micro_batch_indices(config.batch))
    job = TrainingJob(training, config, hardware, run, inputs, cases.split_rows, started)
    with explaining_failures(run.path):
        job()


def _fit_to_machine(config: RunConfig, hardware: Hardware) -> RunConfig:
    cores = os.cpu_count() or 1
    threads = min(cores, torch.get_num_threads() * config.devices)
    # A scheduler may grant only some of the machine's cores.
    granted = len(os.sched_getaffinity(0)) if sys.platform == "linux" else cores
    workers = min(MOST_WORKERS, granted, cores // config.devices)
    auto = {"threads": threads, "workers": workers if hardware.device.type == "cuda" else 0}
    return config.changed(
        {"device": str(hardware.device), "precision": hardware.precision}
        | {key: value for key, value in auto.items() if getattr(config, key) == "auto"}
    )


def _try_network(training: Training[Any, Any], passes: Sequence[Array]) -> None:
    """Builds it once here, so that what there is to say of it is said once, and early."""
    with torch.random.fork_rng([]):
        network, loaded = training.first_network()
    is_2d = training.info.has_backbone
    name = training.config.backbone.name if is_2d else type(network).__name__
    note(f"  network: {name}, {sum(weight.numel() for weight in network.parameters()):,} weights")
    if is_2d:
        try_size(
            network.get_submodule("encoder"),
            name,
            training.info.channels,
            training.config.images.size,
        )
    if loaded:
        note(loaded)
    if not training.uses_batch_norm(network):
        return
    if is_2d and min(map(len, passes)) < 2:
        raise UserError(
            "batch norm needs two images at a time, but a pass would hold one. "
            "Raise --batch-size, or micro_batch_size."
        )
    if len(passes) > 1:
        warn(
            f"batch norm sees only a micro-batch, 1/{len(passes)} of the batch; the result differs."
        )
