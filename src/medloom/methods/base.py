"""The method interface: how to build a model, and how to train it on one data set.

The engine runs the steps. The task validates the model and draws its report.
"""

import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from medloom.core import ranks
from medloom.core.console import collecting_score_warnings, muted
from medloom.core.settings import Tree
from medloom.data.cases import Case
from medloom.data.checks import CheckedCase, nesting_in
from medloom.data.preprocessing.base import Preprocessor
from medloom.data.training_data import Sample, TrainingData
from medloom.engine.batches import evenly_spaced
from medloom.engine.hardware import Hardware
from medloom.engine.method import Method, Scores, Validation
from medloom.inference.model import Ensemble
from medloom.io.files import UnusableFile, pretty_path
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.io.volume import Array
from medloom.methods import registry
from medloom.methods.settings import RunConfig
from medloom.networks.encoders.base import Encoder
from medloom.networks.encoders.families import ENCODERS, encoder_of
from medloom.networks.lora import has_lora, merge_lora
from medloom.networks.weights import load_initial_weights
from medloom.report.page import Section
from medloom.tasks.base import Options, PredictionTask, Task
from medloom.tasks.embedding.task import Embedding
from medloom.tasks.novelty import typical_features

Config = TypeVar("Config", bound=RunConfig)

MIN_TYPICAL_SCANS = 12
"""A finished model embeds this many training scans, or two batches if that is more."""


class Training(Method, Generic[Config, Sample]):
    """The class alone is enough to load a model. An instance trains one."""

    task: ClassVar[type[Task]]
    preprocessors: ClassVar[tuple[type[Preprocessor[Any]], ...]]
    """One for each dimensionality that it supports. In mixed data, the first wins a tie."""
    encoders: ClassVar[tuple[type[Encoder[Any]], ...]]
    """The encoder families that it can train."""
    paper: ClassVar[str]
    """The citation on the model card."""
    init_needs: ClassVar[tuple[str, ...]] = ()
    """The settings groups, beyond an encoder's, that a model must have to serve as `--init`."""
    init_hint: ClassVar[str] = "Give another model or recipe."
    """The advice in the error about an `--init` that does not fit."""
    tokenizer_json: str | None = None
    """The tokenizer of a model that reads text."""
    unlabelled: Sequence[Sample] = ()
    """The unlabelled scans that it learns from."""
    outside_sets: Mapping[str, Sequence[CheckedCase]] = {}
    """The cases of each external data set that validation also scores."""

    def __init__(
        self, config: Config, data: TrainingData[Sample], init: ModelFolder | None
    ) -> None:
        self.config = config.changed(self.plan(config, data))
        self.data, self.init = data, init
        self.train_size, self.validation_size = len(data.train), len(data.val)
        self.validation_batch = data.preprocessor.batch_size
        self.samples_per_case = data.preprocessor.samples_per_case(config.tree())
        self.info = self._model_info()
        self._extra_tables: list[Section] = []
        if issubclass(self.task, PredictionTask):
            self._typical_scans = max(MIN_TYPICAL_SCANS, 2 * self.validation_batch)
            batches = self._typical_scans / self.validation_batch
            self.closing_batches += math.ceil(batches * self.task.embedding_cost)

    def unused_settings(self) -> set[str]:
        """Returns the settings of the preprocessors and encoders that this run does not use."""
        used = self.data.preprocessor
        keys = {
            key for kind in self.preprocessors for key in kind.settings_keys + kind.training_keys
        }
        keys |= {key for kind in self.encoders for key in (kind.settings_key, *kind.input_keys)}
        family = self.encoder_family()
        return keys - {
            *used.settings_keys,
            *used.training_keys,
            family.settings_key,
            *family.input_keys,
        }

    def _model_info(self) -> ModelInfo:
        config, data, init = self.config, self.data, self.init
        encoder, train = self.encoder_family(), [cached.checked for cached in data.train]
        unused = self.unused_settings()
        return ModelInfo(
            method=config.method,
            recipe=config.recipe,
            task=self.task.name,
            encoder=encoder.name,
            preprocessor=data.preprocessor.name,
            orientation=config.data.orientation,
            dicom_intensities=config.data.dicom_intensities,
            labels=data.labels,
            label_column=config.data.columns.get("label"),
            nesting=nesting_in(train, data.labels),
            settings=config.model_dump(
                mode="json", include=config.kept_with_model.model_fields.keys() - unused
            ),
            split_version=config.data.split_version,
            bases=init.info.bases if init else (),
            fold=config.data.fold,
            **data.preprocessor.model_fields(config.tree(), train),
        )

    # The model

    @staticmethod
    def network_for(info: ModelInfo) -> nn.Module:
        """Builds a model folder's network with random weights: by default, its encoder alone."""
        return nn.ModuleDict({"encoder": encoder_of(info).module})

    @staticmethod
    def plan_preprocessing(config: Config, dimensions: int) -> Tree:
        """Returns a value for each `auto` setting that preprocessing needs from the method."""
        return {}

    @staticmethod
    @abstractmethod
    def plan(config: Config, data: TrainingData[Sample]) -> Tree:
        """Returns a value for each of the method's `auto` settings."""

    def encoder_family(self) -> type[Encoder[Any]]:
        return self.encoders[0]

    def model_weights(self, network: nn.Module) -> dict[str, Tensor]:
        """Returns the weights that are saved in the model folder."""
        return network.state_dict()

    def as_model(self, network: nn.Module) -> Any:
        """Wraps the network being trained as its task's model, without copying it."""
        return self.task.model_class(self.info, self.config, network, self.tokenizer_json)

    def describe(self) -> dict[str, str]:
        """Returns the method's lines in the summary that is printed before training."""
        return {}

    # Initialisation

    @staticmethod
    def open_base(config: Any) -> ModelFolder | None:
        """Opens the pretrained model that the settings name, for a method that adapts one."""
        return None

    @staticmethod
    def network_settings(init: ModelFolder) -> Tree:
        """Returns the settings that make this method's network fit `init`."""
        key = ENCODERS[init.info.encoder].settings_key
        return {key: init.info.settings[key]}

    @staticmethod
    def default_settings(init: ModelFolder) -> Tree:
        """Returns the settings inherited from `init`, or a base, unless the user sets them."""
        return {}

    def initial_weights(self, init: ModelFolder) -> dict[str, Tensor]:
        """Returns the weights of `init` that can be transferred to this network."""
        weights = init.weights()
        if has_lora(weights):
            weights = load_network(init).state_dict()
        same_method = init.info.method == self.info.method
        return {key: weights[key] for key in weights if same_method or key.startswith("encoder.")}

    def first_network(self) -> tuple[nn.Module, str | None]:
        """Returns the model before training, and a summary of what was loaded from `--init`."""
        network = self.network_for(self.info)
        if self.init is None:
            return network, None
        weights = encoder_of(self.info, network).fitted_weights(self.initial_weights(self.init))
        return network, load_initial_weights(network, weights, self.init.path)

    def prepare(self, hardware: Hardware, deadline: float | None) -> None:
        """Resolves the settings in `config` that depend on the machine.

        Every process calls it before training. A time budget ends at `deadline`, a Unix time.
        """

    def fill_cache(self) -> None:
        """Computes what the steps will reuse. It follows `prepare`, except in a dry run."""

    def build_network(self) -> nn.Module:
        network, _ = self.first_network()
        encoder_of(self.info, network).set_up_for_training(network, self.config.recompute)
        return network

    def uses_batch_norm(self, model: nn.Module) -> bool:
        """Returns whether a sample's loss depends on the other samples of its micro-batch."""
        trained = (part for name, part in model.named_children() if name != self.config.freeze)
        return any(isinstance(layer, _BatchNorm) for part in trained for layer in part.modules())

    def case_name(self, case: int) -> str:
        cases = self.data.train
        if self.train_size == len(cases) > case:
            return pretty_path(cases[case].checked.case.images[0])
        return super().case_name(case)

    # Validation. A method whose task predicts nothing overrides these three.

    def validate(self, network: nn.Module, cases: Sequence[int]) -> Validation:
        if not cases:
            return Validation(self._outside_scores(network, 1), {})
        task, chosen = self._validation_task(network, cases)
        scores: Sequence[Any] = task.score_cases(chosen)
        fitted: Tree = {}
        if self.config.postprocessing == "auto":
            scores, fitted = task.fit_postprocessing(chosen, scores)
        metrics, rows = task.monitor(chosen, scores)
        metrics |= self._outside_scores(network, len(cases) / self.validation_size)
        return Validation(metrics, dict(zip(cases, rows, strict=True)), scores, fitted)

    def outside_task(
        self, network: nn.Module, cases: Sequence[CheckedCase]
    ) -> PredictionTask[Any, Any, Any, Any]:
        assert issubclass(self.task, PredictionTask)
        return self.task.for_scoring(Ensemble([self.as_model(network)]), Options(), cases)

    def _outside_scores(self, network: nn.Module, fraction: float) -> Scores:
        """Returns each outside set's first metric, on `fraction` of its cases."""
        scores: Scores = {}
        for name, cases in self.outside_sets.items():
            chosen = [cases[n] for n in evenly_spaced(len(cases), math.ceil(fraction * len(cases)))]
            with muted(), collecting_score_warnings():
                task, scored = self.outside_task(network, cases), [entry.case for entry in chosen]
                metrics = task.summarise(name, scored, task.score_cases(scored)).metrics
            scores |= {f"{name}/{metric}": metrics[metric] for metric in [*metrics][:1]}
        return scores

    def score_table(self, network: nn.Module, validation: Validation) -> list[dict[str, str]]:
        """Returns the last validation's metrics with their intervals. Every process calls it."""
        if not validation.by_case:
            return []
        task, cases = self._validation_task(network, validation.by_case, validation.fitted)
        main, *self._extra_tables = task.tables(task.summarise("val", cases, validation.details))
        return [*map(dict, main.table)]

    def sections(self, network: nn.Module, validation: Validation) -> list[Section]:
        """Returns the rest of the report. The first process calls it, after `score_table`."""
        task, cases = self._validation_task(network, validation.by_case, validation.fitted)
        if not validation.by_case:
            return task.training_example(*task.from_cache(self.data.train[:1]))
        return self._extra_tables + task.figures(cases, validation.details)

    def describe_data(self, network: nn.Module) -> Tree:
        """Returns the fields with which `predict` flags unusual cases. Every process calls it."""
        if not issubclass(self.task, PredictionTask):
            return {}
        scans = [*self.data.train, *self.unlabelled]
        scans = [scans[n] for n in evenly_spaced(len(scans), self._typical_scans)]
        patients = [scan.checked.case.patient_key for scan in scans]
        task, model = self.task, self.as_model(network)

        def embed(shard: Sequence[Sample]) -> list[Array]:
            return model.embed([task.overview(model, scan.as_input().array) for scan in shard])

        features = typical_features(np.array(ranks.distribute(embed, scans)), patients)
        return {"typical_features": features} | task.describe_labels(self.data)

    def _validation_task(
        self, network: nn.Module, cases: Iterable[int], fitted: Mapping[str, Any] | None = None
    ) -> tuple[PredictionTask[Any, Any, Any, Any], list[Case]]:
        assert issubclass(self.task, PredictionTask)
        model = self.as_model(network)
        model.info = model.info.model_copy(update=fitted)
        task = self.task.for_validation(model, self.data)
        chosen = task.from_cache([self.data.val[case] for case in cases])
        task.models.fitted_on.update(case.scan_key for case in chosen if fitted)
        return task, chosen


def training_class_of(info: ModelInfo) -> type[Training[Any, Any]]:
    return registry.method(info.method).training if info.method else ExternalEncoder


def imported_info(method: str, **fields: Any) -> ModelInfo:
    """Describes an imported model, by default with its method's first encoder and preprocessor."""
    training = registry.method(method).training
    parts = {"encoder": training.encoders[0].name, "preprocessor": training.preprocessors[0].name}
    return ModelInfo(method=method, task=training.task.name, **(parts | fields))


class ExternalEncoder(Training[Any, Any]):
    """Describes another library's encoder, so that it loads like any other model."""

    task = Embedding


def load_network(folder: ModelFolder) -> nn.Module:
    """Builds a model folder's network with its weights, and merges any LoRA into them."""
    with torch.random.fork_rng([]):
        network = training_class_of(folder.info).network_for(folder.info)
    weights = folder.weights()
    try:
        network.load_state_dict(encoder_of(folder.info, network).fitted_weights(weights))
    except RuntimeError:
        raise UnusableFile(
            folder.path, "has weights that do not fit its config.json. Copy the model again."
        ) from None
    merge_lora(network)
    return network
