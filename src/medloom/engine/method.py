"""All that the engine knows of a method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from medloom.engine.settings import BatchSize, ScheduleSettings
from medloom.io.volume import Array

Batch = dict[str, Tensor]
Scores = dict[str, float]


@dataclass(frozen=True)
class Validation:
    scores: Scores
    """Of all the cases together; these are logged."""
    by_case: dict[int, Scores]
    details: Sequence[Any] = ()
    """Whatever else of each case the report needs."""


class Objective(ABC):
    """What one update learns from."""

    train_size: int
    """Training cases."""
    samples_per_case: int = 1
    """How many samples in a row come from one case."""
    summed_weights: Array | None = None
    """The running sum of the cases' weights. If set, each sample's case is drawn by itself."""
    on_host: tuple[str, ...] = ()
    """Entries of a batch that decide shapes or branches. A step never reads from its device."""
    ragged: tuple[str, ...] = ()
    """Entries whose size differs by sample. A batch holds them flat, end to end."""

    @abstractmethod
    def sample(self, case: int, rng: np.random.Generator) -> Batch:
        """One sample, which may depend on nothing but the two arguments."""

    def case_name(self, case: int) -> str:
        return f"training case {case + 1}"

    def augment(self, batch: Batch) -> Batch:
        """Work on a whole batch, on its device and in full precision. It draws nothing."""
        return batch

    @abstractmethod
    def losses(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """The terms of the loss, each **summed** over the batch."""

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        """How many things a term sums over, where that is not one for each sample.

        The engine adds the counts of the global batch before it divides, so neither processes
        nor micro-batches change the mean.
        """
        return {}

    def after_update(self, network: nn.Module) -> Batch:
        """Moves what no optimiser owns, and returns what `figures` is to be shown."""
        return {}

    def figures(self, watched: Batch) -> Scores:
        """Further ones to log. This runs on the host, perhaps some steps later."""
        return {}


@dataclass(frozen=True)
class Update:
    objective: Objective
    size: BatchSize
    name: str = ""
    """Tells a step's further updates from its main one."""


class Method(Objective):
    """Written for one device: processes, precision, micro-batches and saving stay outside it."""

    validation_size: int = 0
    validation_batch: int = 1
    """Validation cases that go through the network together."""
    closing_validations: int = 0
    """Further validations that the report costs."""
    restarts_optimizer: bool = False
    """Whether each stage of the schedule has an optimiser of its own."""
    base_digest: str | None = None
    """Of the model that the frozen weights come from. Checkpoints then hold it in their place."""

    @abstractmethod
    def build_network(self) -> nn.Module:
        """The network with its first weights. torch's generator is already seeded."""

    def begin(self, network: nn.Module) -> None:
        """Called on the device before a run's first step, and not when the run goes on."""

    def schedule(self, given: ScheduleSettings) -> ScheduleSettings:
        """`given`, less any stage that the data has nothing for."""
        return given

    def updates(self, stage: int, size: BatchSize) -> Sequence[Update]:
        """Those of each step in a stage, in order. `size` is the run's batch."""
        return [Update(self, size)]

    def validate(self, network: nn.Module, cases: Sequence[int]) -> Validation:
        """Scores these validation cases. Every process is called with all of them."""
        return Validation({}, {})


class ContrastiveObjective(Objective):
    """A loss in two parts, so that each sample meets the whole global batch.

    `losses` is given what `embed` made of every sample, on every process and in every micro-batch.
    """

    @abstractmethod
    def embed(self, network: nn.Module, batch: Batch) -> Batch:
        """Tensors with a row for each sample, which depends on that sample alone."""
