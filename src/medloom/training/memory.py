"""Measures a run's memory, and chooses gradient accumulation and checkpointing to fit a device."""

import math
from collections.abc import Collection
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from medloom.core import ranks
from medloom.core.console import note, warn
from medloom.core.errors import UserError
from medloom.core.settings import Tree, resolved
from medloom.engine.batches import UNKNOWN_STEPS, load_micro_batch
from medloom.engine.hardware import Hardware
from medloom.engine.memory import META, step_memory_gb, usable_gb
from medloom.engine.method import Update
from medloom.engine.settings import BatchSize
from medloom.engine.trainer import Trainer
from medloom.methods.base import Training


class Untraceable(Exception):
    """Another package's method may read a tensor's values in its step."""


class MemoryTrace:
    """Runs passes of a training on the `meta` device, as one of `devices` would."""

    def __init__(self, training: Training[Any, Any], devices: int, recompute: bool) -> None:
        self.training, self.devices = copy(training), devices
        for name, value in vars(training).items():  # a step may add its tensors to these
            if isinstance(value, list | dict | set):
                setattr(self.training, name, copy(value))
        config = self.training.config = training.config.changed({"recompute": recompute})
        with torch.random.fork_rng([]):
            hardware = Hardware(META, resolved(config.precision))
            self._trainer = Trainer(self.training, config, hardware)
        self.uses_batch_norm = training.uses_batch_norm(self._trainer.network)
        stages = range(len(training.schedule(config.schedule).stages))
        by_stage = (self.training.updates(stage, config.batch) for stage in stages)
        self.updates = {update.name: update for updates in by_stage for update in updates}
        """Each kind of update as it is in the last stage that has it, which is the largest."""
        self._pass_gb = cache(self._trace)

    def samples(self, size: BatchSize) -> int:
        """Returns the most samples that a device has in one pass."""
        return math.ceil(size.total / size.accumulation_steps / self.devices)

    def peak_gb(self, name: str, size: BatchSize) -> float:
        weights = self._trainer.network.parameters()
        gradients_gb = sum(weight.nbytes for weight in weights if weight.requires_grad) / 1e9
        # The gradients of earlier passes stay, and the exchange with other ranks copies them.
        copies = (size.accumulation_steps > 1) + (self.devices > 1)
        return self._pass_gb(name, self.samples(size)) + copies * gradients_gb

    def _trace(self, name: str, samples: int) -> float:
        update, config = replace(self.updates[name], size=BatchSize(samples)), self.training.config
        batch = load_micro_batch(update, config.seed, UNKNOWN_STEPS, samples)
        backward = partial(self._trainer.backward, update, [batch])
        try:
            with torch.random.fork_rng([]), ranks.using_layout(ranks.Layout(), None):
                return step_memory_gb(self._trainer.network, config.optimizer, backward)
        except (NotImplementedError, RuntimeError) as error:
            raise Untraceable(error) from None

    def fitting_size(self, update: Update, limit_gb: float, may_split: bool) -> BatchSize | None:
        """Returns the update's size with the fewest passes that fit, or None if none does."""
        size, peak_gb = update.size, partial(self.peak_gb, update.name)
        if peak_gb(size) <= limit_gb:
            return size
        least = max(self.devices, 1 + self.uses_batch_norm)
        if not may_split or size.total < 2 * least:
            return None
        # The micro-batches are as equal as possible, and the smallest needs `least` samples.
        counts = range(2, size.total // least + 1)
        sizes = [BatchSize(size.total, math.ceil(size.total / passes)) for passes in counts]
        low, high = peak_gb(sizes[-1]), peak_gb(sizes[0])
        if low > limit_gb:
            return None
        # The peak is convex in the samples, so a straight line between two sizes lies above it.
        few, many = self.samples(sizes[-1]), self.samples(sizes[0])
        most = few + (many - few) * (limit_gb - low) / max(high - low, 1e-9)
        return next(option for option in sizes if self.samples(option) <= most)


def fit_to_memory(
    training: Training[Any, Any], devices: int, device_gb: float, typed_keys: Collection[str]
) -> Tree:
    """Returns the settings with which a step fits. The global batch size stays as it is."""
    config, limit_gb = training.config, usable_gb(device_gb)
    trace_of = cache(partial(MemoryTrace, training, devices))

    def is_set_by_user(update: Update) -> bool:
        group = update.micro_batch_key.partition(".")[0]
        return bool(update.size.micro_batch) and group in typed_keys

    options = [config.recompute] + [True] * (not config.recompute and "recompute" not in typed_keys)
    attempts = [(recompute, True) for recompute in options]
    if trace_of(config.recompute).uses_batch_norm:  # for which accumulation changes the result
        attempts = [(recompute, False) for recompute in options] + attempts[::-1]
    for recompute, may_split in attempts:
        try:
            trace = trace_of(recompute)
            updates = trace.updates.values()
            sizes = [
                trace.fitting_size(update, limit_gb, may_split and not is_set_by_user(update))
                for update in updates
            ]
        except UserError:  # this network has no gradient checkpointing
            continue
        except Untraceable as error:
            warn(f"the memory of this method cannot be measured without training: {error}")
            return {}
        if all(sizes):
            changes: Tree = {"recompute": True} if recompute != config.recompute else {}
            for update, size in zip(updates, sizes, strict=True):
                if size and size != update.size:
                    changes[update.micro_batch_key] = size.micro_batch
            if changes:
                chosen = ", ".join(f"{key}={str(value).lower()}" for key, value in changes.items())
                note(f"  memory: to fit {device_gb:.3g} GB with the same batch size, {chosen}")
            return changes
    warn(
        f"a step is probably too much for a device with {device_gb:.3g} GB. Leave micro_batch_size "
        "and recompute to medloom, or choose a smaller patch size, image size or network."
    )
    return {}


def peak_memory_gb(training: Training[Any, Any], devices: int) -> float | None:
    """Returns the peak of any update on one of the devices, or None if it cannot be measured."""
    trace = MemoryTrace(training, devices, training.config.recompute)
    try:
        return max(trace.peak_gb(name, update.size) for name, update in trace.updates.items())
    except Untraceable:
        return None
