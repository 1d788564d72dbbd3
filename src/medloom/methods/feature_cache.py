"""Caches the output of an encoder's frozen layers, for a fixed set of augmented views of each case.

An entry is named by a hash of all its inputs, so other runs on the same data reuse it.
"""

import hashlib
import json
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from medloom.core import ranks
from medloom.core.console import progress
from medloom.core.seeds import generator
from medloom.data.cache import (
    CHECKSUM_BYTES,
    checksum_matches,
    entry_path,
    own_part,
    writing_with_checksum,
)
from medloom.engine.hardware import Hardware
from medloom.engine.method import Batch

MAX_CACHE_BYTES = 4 * 2**30
STATE = "state"
"""The prefix of a batch's keys that hold what `Readout.start` returned."""


def cached_features(batch: Batch) -> list[Tensor]:
    """Returns the cached output of the frozen layers, which is empty if the batch has none."""
    count = sum(key.startswith(STATE) for key in batch)
    return [batch[f"{STATE}{index}"] for index in range(count)]


class FeatureCache:
    """It keeps only paths, since a data loader's workers receive a copy of it."""

    def __init__(self, files: list[list[Path]]) -> None:
        self._files = files

    def sample(self, case: int, rng: np.random.Generator) -> Batch:
        files = self._files[case]
        return load(files[rng.integers(len(files))].read_bytes()[:-CHECKSUM_BYTES])


class CacheBuilder:
    def __init__(self, training: Any, network: Any, hardware: Hardware) -> None:
        """`training` is a `CachingTraining`, and the frozen layers of `network` are marked."""
        self.training, self.network, self.hardware = training, network, hardware
        self.batch_size = min(training.validation_batch, 16)

    def bytes_per_view(self) -> int:
        """Returns the size of one view of every case."""
        [entry, *_] = self._entries([self._view(0, 0)])
        return self.training.train_size * sum(value.nbytes for value in entry.values())

    def build(self, views: int) -> FeatureCache:
        """Every process must call it."""
        config, cases = self.training.config, range(self.training.train_size)
        keys = {
            *self.training.data.preprocessor.training_keys,
            *config.kept_with_model.model_fields,
        }
        shared = [self.training.init.digest(), config.model_dump(mode="json", include=keys)]
        shared += [self.network.readout.frozen_fraction, self.hardware.device.type]
        shared += [self.hardware.precision, torch.get_num_threads()]  # they change the rounding
        common = json.dumps(shared).encode()

        def file_of(case: int, view: int) -> Path:
            digest = hashlib.sha256(common)
            for value in self._view(case, view).values():
                digest.update(value.numpy().tobytes())
            return entry_path("features", digest.hexdigest())

        files = [[file_of(case, view) for view in range(views)] for case in cases]
        shard = own_part([*product(cases, range(views))])
        missing = [(case, view) for case, view in shard if not checksum_matches(files[case][view])]
        # A plain view has other keys than an augmented one, so they never share a batch.
        parts = ([pair for pair in missing if bool(pair[1]) == later] for later in (False, True))
        size = self.batch_size
        batches = [part[n : n + size] for part in parts for n in range(0, len(part), size)]
        with progress("Caching features", len(batches)) as advance:
            for batch in batches:
                entries = self._entries([self._view(*pair) for pair in batch])
                for (case, view), entry in zip(batch, entries, strict=False):
                    with writing_with_checksum(files[case][view]) as file:
                        file.write_bytes(save(entry))
                advance("")
        ranks.wait_for_all()
        return FeatureCache(files)

    def _view(self, case: int, view: int) -> Batch:
        """The first view is not augmented, where possible. No view depends on the run's seed."""
        plain = None if view else self.training.plain_sample(case)
        scan = self.training.data.train[case].checked.stats.digest
        return plain or self.training.draw_sample(case, generator(0, f"view of {scan}", view))

    @torch.no_grad()
    def _entries(self, samples: list[Batch]) -> list[Batch]:
        # In batches of one size, a sample's rounding does not depend on which others were missing.
        samples = [*samples, *samples[-1:] * (self.batch_size - len(samples))]
        batch, network = self.training.batch_of(samples, self.hardware), self.network
        with self.hardware.autocast():
            state = network.readout.start(network.encoder_input(batch["image"]))
        if self.hardware.precision == "bf16":
            state = [value.bfloat16() if value.ndim > 2 else value for value in state]
        batch |= {f"{STATE}{index}": value for index, value in enumerate(state)}
        if not network.needs_input:
            del batch["image"]
        on_host = {key: value.cpu() for key, value in batch.items()}
        return [
            {
                key: value[row].clone(memory_format=torch.contiguous_format)
                for key, value in on_host.items()
            }
            for row in range(len(samples))
        ]
