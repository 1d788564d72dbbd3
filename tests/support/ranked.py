"""Work for `launch`, which needs functions that other processes can import."""

import os
import time
from functools import partial
from unittest.mock import patch

import torch
from torch import nn

from medloom.core import ranks
from medloom.core.layout import layouts_for
from medloom.data.cache import check_cache, fill_cache
from medloom.engine.hardware import Hardware
from medloom.engine.launch import launch
from medloom.engine.method import Method
from medloom.engine.settings import TrainSettings
from medloom.engine.trainer import Trainer
from medloom.networks.ops.norms import BatchNorm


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
        trainer = Trainer(Normalised(norm), settings, Hardware(torch.device("cpu"), "fp64"))
        trainer.update([{"x": x.tensor_split(ranks.world_size())[ranks.rank()]}], 0, 1)
        gradients = {
            f"{key}.grad": weight.grad
            for key, weight in trainer.network.named_parameters()
            if weight.grad is not None
        }
        results[name] = trainer.network.state_dict() | gradients
    if ranks.is_first():
        torch.save(results, path)


def in_processes(count, calls):
    """The first process's results. A start takes seconds, so one serves many calls."""
    return launch(partial(_call_all, calls), layouts_for(count, None), "cpu")


def _call_all(calls):
    return [call() for call in calls]


def fill_caches(folder):
    """Which entries each process makes, in a cache that they share and in one of its own."""
    made = {}
    for name, cache in {"shared": folder, "own": folder / str(ranks.rank())}.items():
        with patch.dict(os.environ, MEDLOOM_CACHE=str(cache)):
            check_cache()
            fill_cache((own := []).append, range(3))
        made[name] = ranks.gather(sorted(own))
    return made


def by_rank(*calls):
    calls[ranks.rank()]()


def sleep():
    time.sleep(600)
