"""All that the engine knows of a method."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from torch import Tensor, nn

from medloom.core import ranks

Batch = dict[str, Tensor]
Scores = dict[str, float]


@dataclass(frozen=True)
class Validation:
    scores: Scores
    """Of all the cases together; these are logged."""
    by_case: dict[int, Scores]


class Method(ABC):
    """Written for one device: processes, precision, micro-batches and saving stay outside it."""

    train_size: int
    """Training cases."""
    validation_size: int = 0
    validation_batch: int = 1
    """Validation cases that go through the network together."""
    closing_validations: int = 0
    """Further validations that the report costs."""
    samples_per_case: int = 1
    """How many samples in a row come from one case."""
    base_digest: str | None = None
    """Of the model that the frozen weights come from. Checkpoints then hold it in their place."""

    @abstractmethod
    def build_network(self) -> nn.Module:
        """The network with its first weights. torch's generator is already seeded."""

    def begin(self, network: nn.Module) -> None:  # noqa: B027
        """Called on the device before a run's first step, and not when the run goes on."""

    @abstractmethod
    def sample(self, case: int, rng: np.random.Generator) -> Batch:
        """One sample, which may depend on nothing but the two arguments."""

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

    def after_update(self, network: nn.Module) -> Scores:
        """Moves what no optimiser owns, and returns further figures to log."""
        return {}

    def score_case(self, network: nn.Module, case: int) -> Scores:
        """One validation case's scores; NaN where one is undefined."""
        return {}

    def validate(self, network: nn.Module, cases: Sequence[int]) -> Validation:
        """The means of `score_case`. Every process is called with all the cases."""
        by_case = ranks.shared(lambda own: [self.score_case(network, case) for case in own], cases)
        defined = defaultdict(list)
        for scores in by_case:
            for name, value in scores.items():
                if not math.isnan(value):
                    defined[name].append(value)
        means = {name: fmean(values) for name, values in defined.items()}
        return Validation(means, dict(zip(cases, by_case, strict=True)))


class ContrastiveMethod(Method):
    """A loss in two parts, so that each sample meets the whole global batch.

    `losses` is given what `embed` made of every sample, on every process and in every micro-batch.
    """

    @abstractmethod
    def embed(self, network: nn.Module, batch: Batch) -> Batch:
        """Tensors with a row for each sample, which depends on that sample alone."""
