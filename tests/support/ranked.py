"""Helpers for multi-process tests. `launch` needs functions that other processes can import."""

import gc
import os
import pickle
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from itertools import count
from unittest.mock import patch

import torch
from torch import nn

from medloom.core import ranks
from medloom.core.ranks import layouts_for
from medloom.data.cache import check_cache, fill_cache
from medloom.engine.hardware import Hardware
from medloom.engine.launch import launch
from medloom.engine.method import Method
from medloom.engine.settings import TrainSettings
from medloom.engine.trainer import Trainer
from medloom.methods import registry
from medloom.networks.ops.norms import BatchNorm

from support.plots import no_subplots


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
    """Saves the state and gradients after one update, with synchronised and plain batch norm."""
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


def in_processes(devices, calls):
    """Returns the results of rank 0. A launch takes seconds, so each one runs many calls."""
    return launch(partial(_call_all, calls), layouts_for(devices, None), "cpu")


def _call_all(calls):
    return [call() for call in calls]


class ProcessPair:
    """A group of two processes that is reused across tests, so that it starts only once."""

    def __init__(self, folder):
        self.folder, self.numbers = folder, count()
        self.thread, self.launched = ThreadPoolExecutor(1), None

    def __call__(self, calls):
        """Acts like `in_processes(2, calls)`. After a failure, the next call starts a new pair."""
        number = next(self.numbers)
        _post(self.folder / f"calls-{number}", calls)
        if self.launched is None or self.launched.done():
            serve = partial(_serve, self.folder, number)
            self.launched = self.thread.submit(in_processes, 2, [serve])
        while not (results := self.folder / f"results-{number}").exists():
            if wait([self.launched], timeout=0.02).done:
                self.launched.result()
        return pickle.loads(results.read_bytes())

    def close(self):
        _post(self.folder / f"calls-{next(self.numbers)}", None)
        self.thread.shutdown()


def _post(path, content):
    path.with_suffix(".partial").write_bytes(pickle.dumps(content))
    path.with_suffix(".partial").rename(path)


def _serve(folder, first):
    from matplotlib.figure import Figure

    # This repeats what conftest.py does in the main test process.
    gc.set_threshold(50_000)
    Figure.subplots, Figure.savefig = no_subplots, lambda *_, **__: None
    for number in count(first):
        while not (path := folder / f"calls-{number}").exists():
            time.sleep(0.05)
        if (calls := pickle.loads(path.read_bytes())) is None:
            return
        results = _call_all(calls)
        ranks.wait_for_all()
        if ranks.is_first():
            _post(folder / f"results-{number}", results)


def fill_caches(folder):
    """Returns the entries that each rank writes, with a shared cache and with one per rank."""
    written = {}
    for name, cache in {"shared": folder, "own": folder / str(ranks.rank())}.items():
        with patch.dict(os.environ, MEDLOOM_CACHE=str(cache)):
            check_cache()
            fill_cache((indices := []).append, range(3))
        written[name] = ranks.gather(sorted(indices))
    return written


def with_packages(folder, call):
    """Makes the call as if the packages in `folder` were installed."""
    registry._methods.cache_clear()
    try:
        with patch.object(sys, "path", [str(folder), *sys.path]):
            return call()
    finally:
        registry._methods.cache_clear()


def by_rank(*calls):
    calls[ranks.rank()]()


def sleep():
    time.sleep(600)
