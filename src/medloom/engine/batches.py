"""A sample is a pure function of (seed, step, place in the global batch).

No iterator or random state is saved. Exact resume, and the same update on any number of devices,
both follow from this.
"""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from medloom.core import ranks
from medloom.core.seeds import generator
from medloom.core.settings import resolved
from medloom.engine.method import Batch, Method
from medloom.engine.settings import TrainSettings
from medloom.io.volume import Array


def steps_per_epoch(method: Method, batch_size: int) -> int:
    return math.ceil(method.train_size * method.samples_per_case / batch_size)


def cases_of_step(method: Method, settings: TrainSettings, step: int) -> list[int]:
    """An epoch goes through a fresh permutation, and fills its last batch from the start."""
    epoch, within = divmod(step, steps_per_epoch(method, settings.batch_size))
    places = within * settings.batch_size + np.arange(settings.batch_size)
    order = _permutation(settings.seed, epoch, method.train_size)
    return order[places // method.samples_per_case % method.train_size].tolist()


@lru_cache(maxsize=2)
def _permutation(seed: int, epoch: int, size: int) -> Array:
    return generator(seed, "order", epoch).permutation(size)


def spread_over(size: int, most: int) -> list[int]:
    """Up to `most` evenly spread places among `size`."""
    return [index * size // min(size, most) for index in range(min(size, most))]


def passes_of_step(settings: TrainSettings) -> list[Array]:
    """The places in the global batch that each micro-batch holds.

    The devices share every micro-batch, so their number does not change what batch norm sees.
    """
    size = settings.batch_size
    return np.array_split(np.arange(size), math.ceil(size / (settings.micro_batch_size or size)))


class _Steps(Dataset[list[Batch]]):
    """This process's micro-batches, by step."""

    def __init__(self, method: Method, settings: TrainSettings) -> None:
        self.method, self.settings = method, settings
        self.passes = [
            np.array_split(places, ranks.world_size())[ranks.rank()].tolist()
            for places in passes_of_step(settings)
        ]

    def __getitem__(self, step: int) -> list[Batch]:
        cases = cases_of_step(self.method, self.settings, step)

        def sample(place: int) -> Batch:
            return self.method.sample(
                cases[place], generator(self.settings.seed, "sample", step, place)
            )

        return [default_collate([sample(place) for place in places]) for places in self.passes]


def load_steps(
    method: Method, settings: TrainSettings, steps: Iterable[int]
) -> Iterator[list[Batch]]:
    loader = DataLoader(
        _Steps(method, settings),
        batch_size=None,
        sampler=steps,
        num_workers=resolved(settings.workers),
        pin_memory=settings.device.startswith("cuda"),
        generator=torch.Generator(),  # or the loader draws from the global one
    )
    return iter(loader)
