"""What a method adds to the engine's view of it: its plan, its model and its pictures."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Generic, Literal, TypeVar

import numpy as np
from torch import Tensor, nn

from medloom.core.settings import Spacing, Tree
from medloom.data.labels import Labels, labelled_in
from medloom.data.prepared import PreparedCase
from medloom.engine.method import Method, Scores
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.methods.initial_weights import load_initial_weights
from medloom.methods.settings import RunConfig
from medloom.report.figures import Picture

Config = TypeVar("Config", bound=RunConfig)


@dataclass(frozen=True)
class TrainingData:
    train: Sequence[PreparedCase]
    val: Sequence[PreparedCase]
    labels: Labels

    @cached_property
    def partly_labelled(self) -> bool:
        """Whether some source lacks some label."""
        return not all(all(labelled_in(case.checked.labels, self.labels)) for case in self.train)

    def median_shape(self) -> list[float]:
        return np.median([case.shape for case in self.train], axis=0).tolist()

    def median_spacing_mm(self) -> Spacing:
        x, y, z = np.median([case.spacing_mm for case in self.train], axis=0).tolist()
        return x, y, z


class Training(Method, Generic[Config]):
    """One method on one data set."""

    task: ClassVar[Literal["encoder", "masks"]]
    paper: ClassVar[str]
    """The credit on the model card."""

    def __init__(self, config: Config, data: TrainingData, init: ModelFolder | None) -> None:
        self.config = config.changed(self.plan(config, data))
        self.data, self.init = data, init
        self.train_size, self.validation_size = len(data.train), len(data.val)
        self.samples_per_case = config.crops_per_scan
        seen = [case.checked.facts for case in data.train]
        self.info = ModelInfo(
            method=config.method,
            recipe=config.recipe,
            task=self.task,
            modalities=tuple(sorted({facts.modalities for facts in seen})),
            channel_names=max((case.checked.case.channel_names for case in data.train), key=len),
            labels=data.labels,
            settings=self.config.model_dump(
                mode="json", include=set(config.kept_with_model.model_fields)
            ),
            trained_on=tuple(sorted({facts.digest for facts in seen})),
            init_trained_on=tuple(sorted({*init.info.trained_on, *init.info.init_trained_on}))
            if init
            else (),
        )

    @staticmethod
    @abstractmethod
    def network_for(info: ModelInfo) -> nn.Module:
        """The network that a model folder describes, with random weights."""

    @staticmethod
    @abstractmethod
    def network_settings(init: ModelFolder) -> Tree:
        """The settings that make this method's network fit `init`; an error if none do."""

    @staticmethod
    @abstractmethod
    def plan(config: Config, data: TrainingData) -> Tree:
        """A value for each of the method's `auto` settings."""

    @abstractmethod
    def pictures(self, network: nn.Module, scores: dict[int, Scores]) -> list[Picture]:
        """For the report, given the last validation."""

    def initial_weights(self, init: ModelFolder) -> dict[str, Tensor]:
        """Those of `init` that mean the same here."""
        weights = init.weights()
        if init.info.method == self.info.method:
            return weights
        return {key: weight for key, weight in weights.items() if key.startswith("encoder.")}

    def build_network(self) -> nn.Module:
        return self.first_network()[0]

    def first_network(self) -> tuple[nn.Module, str | None]:
        """The network before training, and a sentence on what `--init` gave it."""
        network = self.network_for(self.info)
        if self.init is None:
            return network, None
        return network, load_initial_weights(
            network, self.initial_weights(self.init), self.init.path
        )
