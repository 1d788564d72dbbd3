"""The base of a loss that needs the whole global batch, such as batch Dice."""

import numpy as np

from medloom.engine.method import Batch, ContrastiveObjective, Objective


class GlobalBatchObjective(ContrastiveObjective):
    """Takes its samples and their augmentation from `training`. A subclass adds the loss."""

    def __init__(self, training: Objective) -> None:
        self.training, self.train_size = training, training.train_size
        self.samples_per_case = training.samples_per_case
        self.summed_weights = training.summed_weights
        self.on_host, self.ragged = training.on_host, training.ragged

    def sample(self, case: int, rng: np.random.Generator) -> Batch:
        return self.training.sample(case, rng)

    def case_name(self, case: int) -> str:
        return self.training.case_name(case)

    def augment(self, batch: Batch) -> Batch:
        return self.training.augment(batch)
