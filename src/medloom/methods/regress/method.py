"""Regression of a standardised value. The Huber loss limits the harm of a mistyped one."""

from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.io.volume import Array
from medloom.methods.regress.settings import RegressConfig
from medloom.methods.whole_case import WholeCaseTraining
from medloom.networks.encoders.families import encoder_of
from medloom.networks.heads import Regressor
from medloom.tasks.regression.target import values_of
from medloom.tasks.regression.task import Regression

HUBER_DELTA = 2
"""Errors beyond this many standard deviations count linearly."""


class RegressTraining(WholeCaseTraining[RegressConfig]):
    task, prior_precision = Regression, 1.0
    paper = (
        'The loss: Huber, "Robust Estimation of a Location Parameter", Annals of Mathematical '
        "Statistics 35, 1964."
    )

    @staticmethod
    def network_for(info: ModelInfo) -> Regressor:
        return Regressor(encoder_of(info), info.settings["readout_blocks"])

    @cached_property
    def _values(self) -> Array:
        return values_of([cached.checked.case for cached in self.data.train])

    @cached_property
    def _standardised(self) -> Tensor:
        return torch.from_numpy((self._values - self._mean) / self._values.std())

    @cached_property
    def _mean(self) -> float:
        return float(np.float32(self._values.mean()))  # as the model stores it

    def initial_weights(self, init: ModelFolder) -> dict[str, Tensor]:
        # Nothing says whether an earlier head predicted the same quantity.
        weights = super().initial_weights(init)
        return {key: weights[key] for key in weights if key.startswith("encoder.")}

    def build_network(self) -> nn.Module:
        network = super().build_network()
        network.get_buffer("target_mean").fill_(self._mean)
        network.get_buffer("target_std").fill_(self._values.std())
        return network

    def truth(self, case: int) -> Tensor:
        return self._standardised[case].clone()

    def output_loss(self, outputs: Tensor, truth: Tensor) -> Tensor:
        return F.huber_loss(outputs[:, 0], truth, reduction="sum", delta=HUBER_DELTA)


TRAINING = RegressTraining
