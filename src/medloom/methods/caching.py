"""Training from the cached output of an encoder's frozen layers, where the budget favours that."""

import time
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from medloom.core import ranks
from medloom.core.autocast import full_precision
from medloom.core.console import note
from medloom.core.errors import counted
from medloom.core.settings import Auto
from medloom.data.training_data import Sample
from medloom.engine.batches import collate_samples
from medloom.engine.hardware import Hardware
from medloom.engine.method import Batch
from medloom.methods.base import Config, Training
from medloom.methods.budget import Budget
from medloom.methods.feature_cache import MAX_CACHE_BYTES, STATE, CacheBuilder, FeatureCache

TIMED_SAMPLES = 8


class CachingTraining(Training[Config, Sample]):
    """A subclass draws and augments samples. This class may replace them with cached features.

    A network that has a `readout` can start from those.
    """

    _cache: FeatureCache | None = None
    _build_cache: Callable[[], FeatureCache] | None = None

    # What a subclass provides

    @abstractmethod
    def draw_sample(self, case: int, rng: np.random.Generator) -> Batch: ...

    @abstractmethod
    def augment_samples(self, batch: Batch) -> Batch:
        """Returns a batch with the network's input as `image`."""

    def plain_sample(self, case: int) -> Batch | None:
        """Returns a case without augmentation, as the network's input, or None if it cannot."""
        return None

    # Samples

    def sample(self, case: int, rng: np.random.Generator) -> Batch:
        return self._cache.sample(case, rng) if self._cache else self.draw_sample(case, rng)

    def augment(self, batch: Batch) -> Batch:
        return batch if "image" in batch or f"{STATE}0" in batch else self.augment_samples(batch)

    def batch_of(self, samples: list[Batch], hardware: Hardware) -> Batch:
        with full_precision(hardware.device):
            return self.augment(hardware.move(collate_samples(samples, self.ragged), self.on_host))

    # The cache

    def plan_cache(
        self, network: Any, views: int | Auto, budget: Budget, hardware: Hardware
    ) -> int:
        """Returns the number of views that `fill_cache` will cache."""
        frozen = network.readout.frozen_fraction if hasattr(network, "readout") else 0
        builder = CacheBuilder(self, network, hardware)
        if views == "auto":
            views = budget.cached_views(frozen) if frozen else 0
            views = views and min(views, MAX_CACHE_BYTES // builder.bytes_per_view())
        if frozen and views:
            note(f"  frozen layers: computed once, for {counted(views, 'view')} of each case")
            self._build_cache = partial(builder.build, views)
        return views

    def fill_cache(self) -> None:
        if self._build_cache:
            self._cache, self._build_cache = self._build_cache(), None

    def budget(self, network: Any, hardware: Hardware, deadline: float | None) -> Budget:
        config = self.config
        if config.steps or deadline is None:
            return Budget(epochs=(config.steps or 0) * config.batch_size / self.train_size)
        if not hasattr(network, "readout"):
            return Budget()
        rng = np.random.default_rng(0)
        samples = [self.draw_sample(n % self.train_size, rng) for n in range(TIMED_SAMPLES)]
        images, seconds = self.batch_of(samples, hardware)["image"], []
        for _ in range(3):  # the first pass also allocates memory and chooses kernels
            started = time.perf_counter()
            with torch.no_grad(), hardware.autocast():
                network.readout(network.encoder_input(images))[-1].sum().item()
            seconds.append((time.perf_counter() - started) / TIMED_SAMPLES / ranks.world_size())
        passes = (deadline - time.time()) / min(seconds) - self.validation_size
        return Budget(forward_passes=ranks.gather(max(passes, 0) / self.train_size)[0])
