"""What a method learns from: the cached training and validation cases, and their labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from medloom.core.settings import Spacing
from medloom.data.cases import Case
from medloom.data.labels import Classes, Labels, labelled_in
from medloom.data.preprocessing.base import Cached, Preprocessor
from medloom.data.preprocessing.volumes import CachedVolume
from medloom.data.terms import Statement
from medloom.io.volume import Array

Sample = TypeVar("Sample", bound=Cached, covariant=True)


@dataclass(frozen=True)
class TrainingData(Generic[Sample]):
    train: Sequence[Sample]
    val: Sequence[Sample]
    preprocessor: type[Preprocessor[Any]]
    labels: Labels
    """What the model is to predict: the labels of its masks, or its classes."""
    classes: Classes
    """The image-level classes of the training cases, whether or not they are learnt."""
    statements: Sequence[Statement] = ()
    """Definitions, synonyms and relations of terms. With these, there may be no scans."""
    unlabelled: Sequence[Case] = ()
    """The training scans without labels, for a method that can use them. They are not read yet."""

    @property
    def dimensions(self) -> int:
        return self.preprocessor.spatial_dims

    @cached_property
    def partly_labelled(self) -> bool:
        """Whether some source lacks some mask label."""
        return not all(all(labelled_in(case.checked.labels, self.labels)) for case in self.train)

    @cached_property
    def train_truth(self) -> Array:
        return self.classes.truth([cached.checked.case for cached in self.train])

    @cached_property
    def val_truth(self) -> Array:
        return self.classes.truth([cached.checked.case for cached in self.val])

    def median_shape(self: "TrainingData[CachedVolume]") -> list[float]:
        return np.median([case.shape for case in self.train], axis=0).tolist()

    def median_spacing_mm(self: "TrainingData[CachedVolume]") -> Spacing:
        x, y, z = np.median([case.spacing_mm for case in self.train], axis=0).tolist()
        return x, y, z
