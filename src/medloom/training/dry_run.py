"""Plans a run and measures the memory of its step, without training or writing a run folder."""

import time
from functools import partial
from itertools import islice
from typing import Any

import torch

from medloom.core.console import warn
from medloom.core.ranks import layouts_for
from medloom.core.settings import resolved
from medloom.engine.batches import UNKNOWN_STEPS, load_steps, updates_of_step
from medloom.engine.hardware import Hardware
from medloom.engine.length import fixed_length
from medloom.engine.memory import META, step_memory_gb, usable_gb
from medloom.engine.optimizers import stage_starts
from medloom.engine.trainer import Trainer
from medloom.io.model_folder import ModelFolder
from medloom.methods.base import Training
from medloom.methods.settings import RunConfig
from medloom.training.cases import build_training, fit_preprocessor, select_training_cases
from medloom.training.plan import Plan, fit_to_machine, layouts_with_samples, summary_of


def plan_run(config: RunConfig, init: ModelFolder | None) -> Plan:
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
    with torch.random.fork_rng([]):
        deadline = None if training.config.steps else started + 60 * (config.minutes or 0)
        training.prepare(hardware, deadline)
        config = training.config
        trainer = Trainer(training, config, Hardware(META, resolved(config.precision)))
        memory_gb = _memory_gb(training, trainer)
        with META:  # the model has none of the heads or teachers that only training needs
            parameters = sum(map(torch.numel, training.network_for(training.info).parameters()))

    card_gb = config.device_memory_gb or planned.memory_gb
    if card_gb and memory_gb and memory_gb > usable_gb(card_gb):
        warn(
            f"a step needs {memory_gb:.1f} GB, which is too much for a device with {card_gb:.3g} "
            "GB. Try --set micro_batch_size=1 or --set recompute=true."
        )
    return Plan(config.tree(), parameters, memory_gb, summary_of(training))


def _memory_gb(training: Training[Any, Any], trainer: Trainer) -> float | None:
    """Returns the peak of any update, on one of the devices."""
    config = training.config.changed({"workers": 0, "device": "cpu"})
    steps, peaks = config.steps or UNKNOWN_STEPS, []
    stages = sorted({*stage_starts(training.schedule(config.schedule), steps)} - {steps})
    batches = load_steps(training, config, stages, world_size=config.devices)
    for step, loaded in zip(stages, batches, strict=True):
        remaining = iter(loaded)
        for update in updates_of_step(training, config, step, steps):
            passes = partial(
                trainer.backward, update, islice(remaining, update.size.accumulation_steps)
            )
            try:
                peaks.append(step_memory_gb(trainer.network, config.optimizer, passes))
            except (NotImplementedError, RuntimeError) as error:
                # Another package's method may read a tensor's values in its step.
                warn(f"the memory of this method cannot be measured without training: {error}")
                return None
    return max(peaks)
