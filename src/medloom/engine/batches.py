"""A sample is a pure function of (seed, step, place in the global batch).

No iterator or random state is saved. Exact resume, and the same update on any number of devices,
both follow from this.
"""

import math
from collections.abc import Container, Generator, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from medloom.core import ranks
from medloom.core.seeds import generator
from medloom.core.settings import resolved
from medloom.engine import schedules
from medloom.engine.launch import leave_stopping_to_parent
from medloom.engine.method import Batch, Method, Objective, Update
from medloom.engine.settings import BatchSize, TrainSettings
from medloom.io.volume import Array

ENDLESS = 10**9
"""The length of a run that has none yet."""


def steps_per_epoch(objective: Objective, batch_size: int) -> int:
    return math.ceil(objective.train_size * objective.samples_per_case / batch_size)


def updates_of_step(
    method: Method, settings: TrainSettings, step: int, steps: int
) -> Sequence[Update]:
    stage = schedules.stage_of(method.schedule(settings.schedule), step, steps)
    return method.updates(stage, settings.batch)


def cases_of_update(update: Update, seed: int, step: int) -> list[int]:
    """An epoch goes through a fresh permutation, and fills its last batch from the start."""
    objective, size = update.objective, update.size.whole
    if (sums := objective.summed_weights) is not None:
        rng = generator(seed, f"draw{update.name}", step)
        drawn = np.searchsorted(sums, sums[-1] * rng.random(size), side="right")
        return drawn.repeat(objective.samples_per_case)[:size].tolist()
    epoch, within = divmod(step, steps_per_epoch(objective, size))
    places = within * size + np.arange(size)
    order = _permutation(seed, epoch, objective.train_size)
    return order[places // objective.samples_per_case % objective.train_size].tolist()


@lru_cache(maxsize=2)
def _permutation(seed: int, epoch: int, size: int) -> Array:
    return generator(seed, "order", epoch).permutation(size)


def evenly_spaced(size: int, most: int) -> list[int]:
    """Up to `most` evenly spread places among `size`."""
    return [index * size // min(size, most) for index in range(min(size, most))]


def micro_batch_indices(size: BatchSize) -> list[Array]:
    """The places in the global batch that each micro-batch holds.

    The devices share every micro-batch, so their number does not change what batch norm sees.
    """
    return np.array_split(np.arange(size.whole), size.passes)


class _Steps(Dataset[list[Batch]]):
    """This process's micro-batches, by step: those of one update after those of another."""

    def __init__(self, method: Method, settings: TrainSettings) -> None:
        self.method, self.settings = method, settings
        self.rank, self.world_size = ranks.rank(), ranks.world_size()

    def __getitem__(self, step: int) -> list[Batch]:
        updates = updates_of_step(self.method, self.settings, step, self.settings.steps or ENDLESS)
        return [batch for update in updates for batch in self._micro_batches(update, step)]

    def _micro_batches(self, update: Update, step: int) -> Iterator[Batch]:
        seed, purpose = self.settings.seed, f"sample{update.name}"
        cases = cases_of_update(update, seed, step)
        for places in micro_batch_indices(update.size):
            own = np.array_split(places, self.world_size)[self.rank].tolist()
            samples = [
                update.objective.sample(cases[n], generator(seed, purpose, step, n)) for n in own
            ]
            yield collated(samples, update.objective.ragged)


def collated(samples: Sequence[Batch], ragged: Container[str]) -> Batch:
    return {
        key: torch.cat([own[key].flatten() for own in samples])
        if key in ragged
        else default_collate([own[key] for own in samples])
        for key in samples[0]
    }


def load_steps(
    method: Method, settings: TrainSettings, steps: Iterable[int]
) -> Generator[list[Batch], None, None]:
    """Closing it ends the workers."""
    loader = DataLoader(
        _Steps(method, settings),
        batch_size=None,
        sampler=steps,
        num_workers=resolved(settings.workers),
        worker_init_fn=leave_stopping_to_parent,
        pin_memory=settings.device.startswith("cuda"),
        generator=torch.Generator(),  # or the loader draws from the global one
    )
    batches: Any = iter(loader)
    try:
        yield from batches
    finally:
        if loader.num_workers:  # a traceback may keep them alive, and they ignore SIGTERM
            batches._shutdown_workers()
