"""All that the engine knows of a method."""

from abc import ABC, abstractmethod

import numpy as np
from torch import Tensor, nn

Batch = dict[str, Tensor]
Scores = dict[str, float]


class Method(ABC):
    """Written for one device: processes, precision, micro-batches and saving stay outside it."""

    train_size: int
    """Training cases."""
    validation_size: int = 0
    samples_per_case: int = 1
    """How many samples in a row come from one case."""

    @abstractmethod
    def build_network(self) -> nn.Module:
        """The network with its first weights. torch's generator is already seeded."""

    @abstractmethod
    def sample(self, case: int, rng: np.random.Generator) -> Batch:
        """One sample, which may depend on nothing but the two arguments."""

    @abstractmethod
    def losses(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """The terms of the loss, each **summed** over the batch."""

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        """How many things a term sums over, where that is not one for each sample.

        The engine adds the counts of the global batch before it divides, so neither processes
        nor micro-batches change the mean.
        """
        return {}

    def validate(self, network: nn.Module, case: int) -> Scores:
        """One validation case's scores; NaN where one is undefined."""
        return {}
