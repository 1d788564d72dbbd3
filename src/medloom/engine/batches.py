"""Batch loading. A sample is a pure function of (seed, step, index in the global batch).

No iterator or random state is saved. This is why a run resumes exactly, and makes the same update
on any number of devices.
"""

import math
from collections.abc import Container, Generator, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, cycle, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from medloom.core import ranks
from medloom.core.seeds import generator
from medloom.core.settings import resolved
from medloom.engine.launch import ignore_stop_signals
from medloom.engine.method import Batch, Method, Objective, Update
from medloom.engine.pace import stage_at
from medloom.engine.settings import BatchSize, TrainSettings
from medloom.engine.workers import START_METHOD, affordable_workers
from medloom.io.volume import Array

UNKNOWN_STEPS = 10**9
"""A placeholder step count for a run whose length is not yet known."""
DISTINCT_SAMPLES = 16


def steps_per_epoch(objective: Objective, batch_size: int) -> int:
    return math.ceil(objective.train_size * objective.samples_per_case / batch_size)


def updates_of_step(
    method: Method, settings: TrainSettings, step: int, steps: int
) -> Sequence[Update]:
    return method.updates(stage_at(method, settings, step, steps), settings.batch)


def cases_of_update(update: Update, seed: int, step: int) -> list[int]:
    """Returns the batch's cases. Each epoch is a new permutation; its last batch wraps around."""
    objective, size = update.objective, update.size.total
    if (cumulative := objective.summed_weights) is not None:
        rng = generator(seed, f"draw{update.name}", step)
        drawn = np.searchsorted(cumulative, cumulative[-1] * rng.random(size), side="right")
        return drawn.repeat(objective.samples_per_case)[:size].tolist()
    epoch, step_in_epoch = divmod(step, steps_per_epoch(objective, size))
    indices = step_in_epoch * size + np.arange(size)
    order = _permutation(seed, epoch, objective.train_size)
    return order[indices // objective.samples_per_case % objective.train_size].tolist()


@lru_cache(maxsize=2)
def _permutation(seed: int, epoch: int, size: int) -> Array:
    return generator(seed, "order", epoch).permutation(size)


def evenly_spaced(size: int, max_count: int) -> list[int]:
    """Returns up to `max_count` evenly spaced indices below `size`."""
    return [index * size // min(size, max_count) for index in range(min(size, max_count))]


def micro_batch_indices(size: BatchSize) -> list[Array]:
    """Returns the indices into the global batch of each micro-batch of gradient accumulation.

    Every micro-batch is split across the devices, so batch norm statistics do not depend on the
    number of devices.
    """
    return np.array_split(np.arange(size.total), size.accumulation_steps)


class _StepDataset(Dataset[list[Batch]]):
    """This rank's micro-batches for each step, in the order of the step's updates."""

    def __init__(self, method: Method, settings: TrainSettings) -> None:
        self.method, self.settings = method, settings
        self.rank, self.world_size = ranks.rank(), ranks.world_size()

    def __getitem__(self, step: int) -> list[Batch]:
        steps = self.settings.steps or UNKNOWN_STEPS
        updates = updates_of_step(self.method, self.settings, step, steps)
        return [batch for update in updates for batch in self._micro_batches(update, step)]

    def _micro_batches(self, update: Update, step: int) -> Iterator[Batch]:
        seed, purpose = self.settings.seed, f"sample{update.name}"
        cases = cases_of_update(update, seed, step)
        for indices in micro_batch_indices(update.size):
            shard = np.array_split(indices, self.world_size)[self.rank].tolist()
            samples = [
                update.objective.sample(cases[n], generator(seed, purpose, step, n)) for n in shard
            ]
            yield collate_samples(samples, update.objective.ragged)


def load_micro_batch(update: Update, seed: int, step: int, size: int) -> Batch:
    """Returns a typical batch for measuring memory. A few samples are repeated, to save time."""
    cases, objective = cases_of_update(update, seed, step)[:DISTINCT_SAMPLES], update.objective
    samples = [objective.sample(case, generator(seed, "trace", n)) for n, case in enumerate(cases)]
    return collate_samples([*islice(cycle(samples), size)], objective.ragged)


def collate_samples(samples: Sequence[Batch], ragged: Container[str]) -> Batch:
    """Stacks each key over the samples that have it."""
    values = {key: [s[key] for s in samples if key in s] for key in dict.fromkeys(chain(*samples))}
    return {
        key: torch.cat([*map(torch.flatten, parts)]) if key in ragged else default_collate(parts)
        for key, parts in values.items()
    }


def load_steps(
    method: Method, settings: TrainSettings, steps: Iterable[int]
) -> Generator[list[Batch], None, None]:
    """Yields each step's micro-batches. Closing the generator shuts down the loader's workers."""
    dataset, steps = _StepDataset(method, settings), iter(steps)
    if (first := next(steps, None)) is None:
        return
    workers, prefetch = affordable_workers(resolved(settings.workers), lambda: dataset[first])
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=chain([first], steps),
        num_workers=workers,
        prefetch_factor=prefetch or None,
        multiprocessing_context=START_METHOD if workers else None,
        worker_init_fn=ignore_stop_signals,
        pin_memory=settings.device.startswith("cuda"),
        generator=torch.Generator(),  # otherwise the loader draws from the global generator
    )
    batches: Any = iter(loader)
    try:
        yield from batches
    finally:
        if loader.num_workers:  # a traceback may keep them alive, and they ignore SIGTERM
            batches._shutdown_workers()
