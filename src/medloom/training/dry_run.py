"""Plans a run and measures the memory of its step, without training or writing a run folder."""

import time
from collections.abc import Collection

import torch

from medloom.core.ranks import layouts_for
from medloom.core.settings import unflatten
from medloom.engine.hardware import Hardware
from medloom.engine.length import fixed_length
from medloom.engine.memory import META
from medloom.io.model_folder import ModelFolder
from medloom.methods.settings import RunConfig
from medloom.training.cases import build_training, fit_preprocessor, select_training_cases
from medloom.training.memory import fit_to_memory, peak_memory_gb
from medloom.training.outside_sets import read_outside_sets
from medloom.training.plan import Plan, fit_to_machine, layouts_with_samples, summary_of


def plan_run(config: RunConfig, init: ModelFolder | None, typed_keys: Collection[str] = ()) -> Plan:
    """With `device_memory_gb`, it plans for a GPU of that size even where there is none."""
    started, wants_gpu = time.time(), config.device == "auto" or config.device.startswith("cuda")
    if config.device_memory_gb and wants_gpu and not torch.cuda.is_available():
        hardware = Hardware.choose(config.changed({"device": "cpu"}))
        precision = "bf16" if config.precision == "auto" else config.precision
        planned = Hardware(torch.device("cuda"), precision)
    else:
        hardware = planned = Hardware.choose(config)
    [first, *_] = layouts_with_samples(config, layouts_for(config.devices, nodes=1))
    config = fit_to_machine(config.changed({"devices": first.devices}), planned)
    config, cases = fit_preprocessor(config, select_training_cases(config, init), init)
    training = build_training(config, cases, init)
    if config.steps or config.epochs:
        training.config = training.config.changed(fixed_length(training, training.config))
    read_outside_sets(training)
    with torch.random.fork_rng([]):
        deadline = None if training.config.steps else started + 60 * (config.minutes or 0)
        training.prepare(hardware, deadline)
        if card_gb := config.device_memory_gb or planned.memory_gb:
            changes = fit_to_memory(training, config.devices, card_gb, typed_keys)
            training.config = training.config.changed(unflatten(changes))
        memory_gb = peak_memory_gb(training, config.devices)
        with META:  # the model has none of the heads or teachers that only training needs
            parameters = sum(map(torch.numel, training.network_for(training.info).parameters()))
    return Plan(training.config.tree(), parameters, memory_gb, summary_of(training))
