"""Work for `launch`, which needs functions that other processes can import."""

import time

import torch
from torch import nn

from medloom import UserError
from medloom.core import ranks
from medloom.engine.hardware import Hardware
from medloom.engine.learner import Learner
from medloom.engine.method import Method
from medloom.engine.settings import TrainSettings
from medloom.networks.norms import BatchNorm


class Normalised(Method):
    def __init__(self, norm):
        self.norm = norm

    def build_network(self):
        return nn.ModuleDict(
            {"layer": nn.Conv3d(2, 3, 1), "norm": self.norm(3), "unused": nn.Linear(1, 1)}
        )

    def sample(self, case, rng):
        raise NotImplementedError

    def losses(self, network, batch):
        return {"loss": network.norm(network.layer(batch["x"])).exp().mean((1, 2, 3, 4)).sum()}


def normalise(path):
    """Saves the state and the gradients after an update, with shared and with plain batch norm."""
    x = torch.randn(5, 2, 3, 2, 2, generator=torch.Generator().manual_seed(0))
    settings = TrainSettings(
        steps=1, batch_size=5, optimizer={"name": "sgd", "lr": 1, "weight_decay": 0.1}
    )
    results = {}
    for name, norm in {"shared": BatchNorm, "plain": nn.BatchNorm3d}.items():
        learner = Learner(Normalised(norm), settings, Hardware(torch.device("cpu"), "fp64"))
        learner.update([{"x": x.tensor_split(ranks.world_size())[ranks.rank()]}], 0, 1)
        gradients = {
            f"{key}.grad": weight.grad
            for key, weight in learner.network.named_parameters()
            if weight.grad is not None
        }
        results[name] = learner.network.state_dict() | gradients
    if ranks.is_first():
        torch.save(results, path)


def refuse():
    raise UserError("the second says no")


def fail_on_second(fail):
    if ranks.rank() == 1:
        fail()
    time.sleep(600)
