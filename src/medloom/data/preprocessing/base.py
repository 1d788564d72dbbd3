"""The interface between a case and a network's input. A model folder names its preprocessor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from medloom.core.settings import Tree
from medloom.data.cases import Case, Problem
from medloom.data.checks import CheckedCase
from medloom.data.reading import LoadedCase
from medloom.io.model_folder import ModelInfo
from medloom.io.volume import Array, Grid, Volume


@dataclass(frozen=True)
class Input:
    """One case, preprocessed for one model."""

    case: Case
    array: Array
    """(C, H, W) pixels or (C, X, Y, Z) voxels."""
    problems: list[Problem]
    """Warnings about the case. Whoever uses its prediction may add more."""


@dataclass(frozen=True)
class ScanInput(Input):
    """An input that keeps its geometry, so that a mask can be resampled to the original grid."""

    affine: Array
    original: LoadedCase
    """The case before preprocessing."""

    @property
    def volume(self) -> Volume:
        return Volume(self.array, self.affine)

    @property
    def original_grid(self) -> Grid:
        return self.original.image.grid


class Cached(Protocol):
    """A training or validation case that was preprocessed once, into the cache."""

    @property
    def checked(self) -> CheckedCase: ...

    def as_input(self) -> Input: ...


Cases = Sequence[CheckedCase]
Loaded = TypeVar("Loaded")


class Preprocessor(ABC, Generic[Loaded]):
    """Its class methods fit it to training data, and an instance applies what a model stored."""

    name: ClassVar[str]
    """Its name in a model folder."""
    spatial_dims: ClassVar[int]
    settings_keys: ClassVar[tuple[str, ...]]
    """The settings that a model folder keeps for it."""
    training_keys: ClassVar[tuple[str, ...]]
    """The further settings that apply only with it, such as those of its augmentation."""
    batch_size: ClassVar[int] = 1
    """How many cases are held in memory at a time for inference."""
    converts_channels: ClassVar[bool] = False
    """Whether it converts a loaded image to the model's channels, so that they may differ."""

    channels: int
    input_shape: tuple[int, ...]
    """The spatial shape of the network's input."""
    left_right_axis: int
    """The spatial axis of a preprocessed array that runs between left and right."""
    parameters: Tree
    """The fitted values, for a model card."""

    def __init__(self, info: ModelInfo) -> None:
        self.info = info
        self.channels = info.channels

    @staticmethod
    def channel_order(info: ModelInfo) -> tuple[str, ...] | None:
        """Returns the names by which channels are matched, or None if each is a separate scan."""
        return info.channel_names

    @classmethod
    def harmonise(cls, train: Cases, val: Cases, init: ModelInfo | None) -> tuple[Cases, Cases]:
        """Returns the cases with channels that one network can take, or refuses them."""
        return train, val

    @classmethod
    def matching(cls, cases: Cases, train: Cases) -> Cases:
        """Returns those of the cases that can be preprocessed like the harmonised `train`."""
        seen = {checked.stats.modalities for checked in train}
        return [checked for checked in cases if checked.stats.modalities in seen]

    @classmethod
    @abstractmethod
    def fit(cls, config: Tree, train: Cases) -> Tree:
        """Returns its groups of a run's settings, with every `auto` resolved from the data."""

    @classmethod
    @abstractmethod
    def cache(cls, config: Tree, cases: Cases, augmented: bool) -> Sequence[Cached]:
        """Preprocesses the cases once. `augmented` is true for those that are trained on."""

    @classmethod
    @abstractmethod
    def model_fields(cls, config: Tree, train: Cases) -> Tree:
        """Returns the fields of `ModelInfo` that describe the input."""

    @classmethod
    def samples_per_case(cls, config: Tree) -> int:
        return 1

    @abstractmethod
    def inherited_settings(self) -> Tree:
        """Returns the defaults that a run takes over when this model is its `--init`."""

    def with_modality(self, case: Case, modality: str | None = None) -> Case:
        """Returns the case with the channels that the model takes, in `modality` if given."""
        return case

    @abstractmethod
    def load(self, case: Case) -> Loaded: ...

    @abstractmethod
    def from_memory(
        self, image: Any, modality: str | None, affine: ArrayLike | None
    ) -> tuple[Case, Loaded]:
        """Loads what `medloom.load(MODEL).predict` was given for one case."""

    @abstractmethod
    def __call__(self, case: Case, loaded: Loaded) -> Input: ...

    def as_batch(self, arrays: Iterable[Array], like: Tensor) -> Tensor:
        """Stacks preprocessed arrays of one shape, on the device and in the type of `like`."""
        return torch.from_numpy(np.stack([*arrays])).to(like)

    @abstractmethod
    def pool(
        self, encode: Callable[[Tensor], Tensor], arrays: Sequence[Array], like: Tensor
    ) -> Iterator[Tensor]:
        """Yields a vector for each whole array, given a function from a batch to (B, D)."""

    @abstractmethod
    def summary(self) -> dict[str, str]:
        """Returns the lines that `train` prints."""

    @abstractmethod
    def describe(self, input_shape: Sequence[int]) -> Tree:
        """Returns what another tool must do before an exported network, in words and numbers."""
