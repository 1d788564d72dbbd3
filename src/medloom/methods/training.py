"""What a method adds to the engine's view of it: its plan, its model and its report."""

import math
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from medloom.core.settings import Spacing, Tree
from medloom.data.checks import nesting_in
from medloom.data.classes import Classes
from medloom.data.labels import Labels, labelled_in
from medloom.data.preprocessing.volume_cache import CachedVolume
from medloom.data.terms import Statement
from medloom.engine.method import Method, Validation
from medloom.io.files import pretty_path
from medloom.io.model_folder import COLOUR, GREY, ModelFolder, ModelInfo, Task
from medloom.io.volume import Array
from medloom.methods import registry
from medloom.methods.encoders import Prepared
from medloom.methods.initial_weights import load_initial_weights
from medloom.methods.settings import (
    ImageModelSettings,
    ImageRunConfig,
    RunConfig,
    VolumeModelSettings,
    VolumeRunConfig,
)
from medloom.networks.ops.checkpointing import enable_gradient_checkpointing
from medloom.report.page import Section
from medloom.tasks.features import IMAGES_AT_ONCE
from medloom.tasks.image_text import ImageTextNetwork
from medloom.tasks.intervals import estimate, with_interval
from medloom.tasks.label_metrics import Predictions

Config = TypeVar("Config", bound=RunConfig)
Input = TypeVar("Input", bound=Prepared)


@dataclass(frozen=True)
class TrainingData(Generic[Input]):
    train: Sequence[Input]
    val: Sequence[Input]
    labels: Labels
    """What the model is to give: its masks' labels, or its classes."""
    classes: Classes
    """The labels that the training cases have as wholes, whether or not they are learnt."""
    statements: Sequence[Statement] = ()
    """About terms. A method that learns from these may have no scans."""

    @property
    def dimensions(self) -> int:
        return self.train[0].checked.case.dimensions if self.train else 3

    @cached_property
    def partly_labelled(self) -> bool:
        """Whether some source lacks some mask label."""
        return not all(all(labelled_in(case.checked.labels, self.labels)) for case in self.train)

    @cached_property
    def train_truth(self) -> Array:
        return self.classes.truth([own.checked.case for own in self.train])

    @cached_property
    def val_truth(self) -> Array:
        return self.classes.truth([own.checked.case for own in self.val])

    def predictions(self, validation: Validation) -> Predictions:
        """Of a validation that holds each case's probability for each class."""
        probabilities = np.array([list(row.values()) for row in validation.by_case.values()])
        return Predictions(self.classes, probabilities, self.val_truth[list(validation.by_case)])

    def patients(self, validation: Validation) -> list[Hashable]:
        return [self.val[case].checked.case.patient_key for case in validation.by_case]

    def median_shape(self: "TrainingData[CachedVolume]") -> list[float]:
        return np.median([case.shape for case in self.train], axis=0).tolist()

    def median_spacing_mm(self: "TrainingData[CachedVolume]") -> Spacing:
        x, y, z = np.median([case.spacing_mm for case in self.train], axis=0).tolist()
        return x, y, z


class Training(Method, Generic[Config, Input]):
    """One method on one data set."""

    task: ClassVar[Task]
    dimensions: ClassVar[tuple[int, ...]]
    """Of what it takes: 2 for images, 3 for volumes."""
    paper: ClassVar[str]
    """The credit on the model card."""
    reads_terms: ClassVar[bool] = False
    """Whether it knows each label by its words. Labels may then overlap, and channels differ."""
    tokenizer_json: str | None = None
    """For the model folder of a model that reads text."""

    def __init__(self, config: Config, data: TrainingData[Input], init: ModelFolder | None) -> None:
        self.config = config.changed(self.plan(config, data))
        self.data, self.init = data, init
        self.train_size, self.validation_size = len(data.train), len(data.val)
        seen = [case.checked.stats for case in data.train]
        kept = set(config.kept_with_model.model_fields)
        has_backbone = data.dimensions == 2 and isinstance(config, ImageRunConfig)
        mirrored: list[int] = []
        if has_backbone:
            assert isinstance(config, ImageRunConfig)
            self.validation_batch = IMAGES_AT_ONCE
            modalities: list[tuple[str, ...]] = [GREY if config.images.channels == 1 else COLOUR]
            kept -= {*VolumeModelSettings.model_fields, "encoder"}
        else:
            assert isinstance(config, VolumeRunConfig)
            self.samples_per_case = config.crops_per_scan
            mirrored = np.flatnonzero(config.augment.flip_by_axis(config.data.orientation)).tolist()
            modalities = sorted({facts.modalities for facts in seen})
            kept -= {*ImageModelSettings.model_fields}
        inherited = {*init.info.trained_on, *init.info.init_trained_on} if init else ()
        self.info = ModelInfo(
            method=config.method,
            recipe=config.recipe,
            task=self.task,
            modalities=tuple(modalities),
            channel_names=max(
                (own.checked.case.channel_names for own in data.train), key=len, default=()
            ),
            orientation=config.data.orientation,
            labels=data.labels,
            nesting={}
            if self.reads_terms
            else nesting_in([own.checked for own in data.train], data.labels),
            flat=data.dimensions == 2 and not has_backbone,
            settings=self.config.model_dump(mode="json", include=kept),
            trained_on=tuple(sorted({facts.digest for facts in seen})),
            init_trained_on=tuple(sorted(inherited)),
            bases=init.info.bases if init else (),
            fold=config.data.fold,
            mirrored_axes=tuple(mirrored),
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
    def default_settings(init: ModelFolder) -> Tree:
        """Those that `init`, or a base, hands on unless the user sets them."""
        return {}

    def case_name(self, case: int) -> str:
        cases = self.data.train
        is_scan = self.train_size == len(cases) and case < len(cases)
        return (
            pretty_path(cases[case].checked.case.images[0]) if is_scan else super().case_name(case)
        )

    def describe(self) -> dict[str, str]:
        """The method's own lines on what it is about to learn."""
        return {}

    @staticmethod
    @abstractmethod
    def plan(config: Config, data: TrainingData[Input]) -> Tree:
        """A value for each of the method's `auto` settings."""

    @abstractmethod
    def sections(self, network: nn.Module, validation: Validation) -> list[Section]:
        """The method's own part of the report, given the last validation."""

    def score_table(self, network: nn.Module, validation: Validation) -> list[dict[str, str]]:
        """The last validation's scores with their intervals. Every process is called."""
        patients, table = self.data.patients(validation), []
        for name in validation.scores:
            values = np.array([[own.get(name, math.nan)] for own in validation.by_case.values()])
            table.append(
                {
                    "Score": name.replace("/", ": ", 1),
                    "Mean (95% interval)": with_interval(estimate(values, patients)),
                    "Cases": str(np.isfinite(values).sum()),
                }
            )
        return table

    def initial_weights(self, init: ModelFolder) -> dict[str, Tensor]:
        """Those of `init` that mean the same here."""
        weights = init.weights()
        if init.info.method == self.info.method:
            return weights
        if init.info.task == "reports":  # its encoder holds an adapter, to be merged first
            with torch.random.fork_rng([]):
                network = registry.training_class(init.info.method).network_for(init.info)
            assert isinstance(network, ImageTextNetwork)
            network.load_state_dict(weights)
            network.finish()
            weights = network.state_dict()
        return {key: weight for key, weight in weights.items() if key.startswith("encoder.")}

    def uses_batch_norm(self, model: nn.Module) -> bool:
        """Whether a sample's loss depends on the others in its pass."""
        trained = (part for name, part in model.named_children() if name != self.config.freeze)
        return any(isinstance(own, _BatchNorm) for part in trained for own in part.modules())

    def model_weights(self, network: nn.Module) -> dict[str, Tensor]:
        """Those of the network in training that the model folder keeps."""
        return network.state_dict()

    def build_network(self) -> nn.Module:
        network, _ = self.first_network()
        if self.config.recompute:
            enable_gradient_checkpointing(network)
        return network

    def first_network(self) -> tuple[nn.Module, str | None]:
        """The model before training, and a sentence on what `--init` gave it."""
        network = self.network_for(self.info)
        if self.init is None:
            return network, None
        return network, load_initial_weights(
            network, self.initial_weights(self.init), self.init.path
        )
