"""A method's own samples under a loss of the whole global batch, such as batch Dice."""

import numpy as np

from medloom.engine.method import Batch, ContrastiveObjective, Objective


class SameSamples(ContrastiveObjective):
    def __init__(self, training: Objective) -> None:
        self._training, self.train_size = training, training.train_size
        self.samples_per_case = training.samples_per_case
        self.summed_weights = training.summed_weights
        self.on_host, self.ragged = training.on_host, training.ragged

    def sample(self, case: int, rng: np.random.Generator) -> Batch:
        return self._training.sample(case, rng)

    def case_name(self, case: int) -> str:
        return self._training.case_name(case)

    def augment(self, batch: Batch) -> Batch:
        return self._training.augment(batch)
