"""The interface through which the engine trains a method."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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
    """The metrics over all cases, which are logged."""
    by_case: dict[int, Scores]
    details: Sequence[Any] = ()
    """Any other per-case results that the report needs."""
    fitted: Mapping[str, Any] = field(default_factory=dict)
    """What was fitted on these cases, such as a calibration, as fields of the model."""


class Objective(ABC):
    """The samples and the loss of one optimiser update."""

    train_size: int
    """The number of training cases."""
    samples_per_case: int = 1
    """The number of consecutive samples that come from one case."""
    summed_weights: Array | None = None
    """The cases' cumulative sampling weights. If set, cases are drawn with replacement."""
    on_host: tuple[str, ...] = ()
    """Batch keys that decide shapes or branches. They stay on the CPU, so a step never syncs."""
    ragged: tuple[str, ...] = ()
    """Batch keys whose size differs between samples. They are flattened and concatenated."""

    @abstractmethod
    def sample(self, case: int, rng: np.random.Generator) -> Batch:
        """Returns one sample, which must depend only on the two arguments."""

    def case_name(self, case: int) -> str:
        return f"training case {case + 1}"

    def augment(self, batch: Batch) -> Batch:
        """Augments a batch on its device, in full precision, without drawing random numbers."""
        return batch

    @abstractmethod
    def losses(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """Returns the terms of the loss, each **summed** over the batch."""

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        """Returns the number of elements that a term sums over, if that is not one per sample.

        The engine adds the counts of the global batch before it divides, so the mean depends on
        neither the number of processes nor gradient accumulation.
        """
        return {}

    def after_update(self, network: nn.Module) -> Batch:
        """Updates any state outside the optimiser, and returns the tensors for `figures`."""
        return {}

    def figures(self, watched: Batch) -> Scores:
        """Returns extra metrics to log. This runs on the CPU, possibly a few steps later."""
        return {}


@dataclass(frozen=True)
class Update:
    objective: Objective
    size: BatchSize
    name: str = ""
    """Distinguishes a step's additional updates from its main one, whose name is empty."""

    @property
    def micro_batch_key(self) -> str:
        """The setting that holds its micro-batch size."""
        return ".".join(filter(None, [self.name, "micro_batch_size"]))


class Method(Objective):
    """A method is written for one device.

    The engine handles processes, mixed precision, gradient accumulation and checkpoints.
    """

    validation_size: int = 0
    validation_batch: int = 1
    """The batch size of validation."""
    closing_validations: int = 0
    """The time that the report takes, as a number of extra validations."""
    closing_batches: int = 3
    """The batches that the report predicts again for its figures."""
    restarts_optimizer: bool = False
    """Whether each stage of the schedule starts with a fresh optimiser state."""
    base_digest: str | None = None
    """The checksum of the frozen base model. Checkpoints store it instead of those weights."""

    @abstractmethod
    def build_network(self) -> nn.Module:
        """Returns the network with its initial weights. torch's generator is already seeded."""

    def lr_scales(self, network: nn.Module) -> Mapping[nn.Parameter, float]:
        """Returns further learning rate multipliers, for single parameters."""
        return {}

    def begin(self, network: nn.Module) -> None:
        """Runs on the device before a run's first step, but not when the run is resumed."""

    def begin_stage(self, network: nn.Module, stage: int, is_resumed: bool) -> None:
        """Runs in every process before a stage's samples are loaded, also in a resumed stage."""

    def seconds_between_stages(self, network: nn.Module) -> float:
        """Estimates the time that all calls of `begin_stage` will take."""
        return 0

    def schedule(self, given: ScheduleSettings) -> ScheduleSettings:
        """Returns the schedule without any stage for which there is no data."""
        return given

    def updates(self, stage: int, size: BatchSize) -> Sequence[Update]:
        """Returns the updates of each step of a stage, in order. `size` is the batch size."""
        return [Update(self, size)]

    def validate(self, network: nn.Module, cases: Sequence[int]) -> Validation:
        """Scores these validation cases. Every process is called with all of them."""
        return Validation({}, {})


class ContrastiveObjective(Objective):
    """A loss in two parts, so that each sample is compared with the whole global batch.

    `losses` receives the outputs of `embed`, gathered from all processes and micro-batches.
    """

    @abstractmethod
    def embed(self, network: nn.Module, batch: Batch) -> Batch:
        """Returns tensors with one row per sample, which must depend on that sample alone."""
