"""The task interface: everything that depends on what a model outputs.

A task knows no method. Its `Target` says what a case needs in order to be trained on or scored.
The task itself predicts, scores, reports and writes files.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from medloom.core.errors import UserError
from medloom.core.settings import Tree
from medloom.data.cache import file_states
from medloom.data.cases import Case, Discovered, Problem
from medloom.data.checks import CheckedCase, stop_at_errors
from medloom.data.labels import Classes
from medloom.data.settings import DataSettings
from medloom.data.training_data import TrainingData
from medloom.engine.method import Scores
from medloom.inference.model import Ensemble, LoadedModel
from medloom.inference.predictor import In, Model, Output, Predictor
from medloom.io.model_folder import ModelInfo
from medloom.io.predictions import digest_of
from medloom.io.volume import Array
from medloom.report.page import Section
from medloom.tasks.intervals import Estimate
from medloom.tasks.novelty import novelty
from medloom.tasks.prompts import Prompt
from medloom.tasks.results import Evaluation, Measure, PredictResult, Scored
from medloom.tasks.selection import NOTHING_SCORED
from medloom.tasks.targets import Target


@dataclass(frozen=True)
class Options:
    """The command-line flags that are passed to a task."""

    prompt: Sequence[Prompt] = ()
    multi_label: bool = False
    tta: bool = False
    separate: bool = False
    probabilities: bool = False
    format: str = "nifti"
    modality: str | None = None
    tolerance_mm: float | None = None
    """The tolerance of the surface Dice. Without it, no surface metric is computed."""
    overwrite: bool = False
    """Whether `predict` may replace files that it did not write, and make no backups."""

    def refuse_others(self, accepted: Collection[str], subject: str) -> None:
        """Refuses the flags that only some tasks take, unless they are among `accepted`."""
        for name, purpose in _TASK_FLAGS.items():
            if name not in accepted and getattr(self, name) not in ([], getattr(Options, name)):
                flag = f"--{name.replace('_', '-')}"
                raise UserError(f"{subject} takes no {flag}, which is for {purpose}. Leave it out.")


_TASK_FLAGS = {
    "prompt": "a model of ace-lora or SAT",
    "multi_label": "image-text models",
    "tta": "a model that predicts masks or labels",
    "separate": "masks",
    "format": "masks",
}


class PrimaryMetric(ABC):
    """The metric by which `compare` ranks models on one set of held-out cases."""

    name: ClassVar[str]
    title: ClassVar[str]
    validation_cases: ClassVar[int]
    """How many cases a trial validates on. Few suffice, as `compare` scores its model later."""
    has_probe: ClassVar[bool] = False
    """Whether the task can be learnt by a linear model of frozen features."""

    def __init__(self, cases: Sequence[Case], classes: Classes) -> None:
        """`classes` are those of the training cases."""
        self.cases, self.classes = cases, classes
        self.patients = [case.patient_key for case in cases]

    @abstractmethod
    def estimate(self, values: Mapping[str, Array]) -> Estimate | None:
        """Returns the metric, given `Task.values_by_label`."""

    def probe(self, features: Array, cases: Sequence[Case], scored: Array) -> dict[str, Array]:
        """Fits that model to the cases, and returns `Task.values_by_label` for `scored`."""
        raise NotImplementedError

    def caveat(self) -> str | None:
        """Returns a warning if there are too few cases to rank the models."""
        return None


Score = TypeVar("Score")


class Task(ABC):
    """The purpose of a kind of model. One that makes predictions has a `PredictionTask`."""

    name: ClassVar[str]
    """Its name in a model folder and in results."""
    model_kind: ClassVar[str]
    """What such a model is called, such as "a classifier"."""
    target: ClassVar[Target]
    model_class: ClassVar[type[LoadedModel]] = LoadedModel
    flags: ClassVar[tuple[str, ...]] = ()
    """The task-specific flags that it accepts."""
    primary_metric: ClassVar[type[PrimaryMetric] | None] = None
    output_name: ClassVar[str] = "logits"
    """The name of an exported network's output."""

    @staticmethod
    @abstractmethod
    def usage(info: ModelInfo, model: str) -> str:
        """Returns the command that uses such a model, for its card and for messages."""

    @staticmethod
    @abstractmethod
    def describe_output(model: Any) -> str:
        """Describes the post-processing that the output of an exported network needs."""

    @staticmethod
    def describe_postprocessing(info: ModelInfo) -> str | None:
        """Returns a few words for the end of a run and for the model card."""
        return None

    @classmethod
    def ensemble_traits(cls, info: ModelInfo) -> dict[str, object]:
        """Returns what the members of an ensemble must have in common, beside their input."""
        return {}

    @classmethod
    def evaluate(
        cls, models: Ensemble[Any], options: Options, data: DataSettings, split: str | None
    ) -> Scored:
        """Scores a model that makes no prediction for each case."""
        raise cls.needs_fine_tuning(models.first)

    @classmethod
    def needs_fine_tuning(cls, model: LoadedModel) -> UserError:
        return UserError(
            f"{model} is {cls.model_kind}, which predicts no masks or labels. Fine-tune it first: "
            f"{cls.usage(model.info, str(model))}\n"
            "`medloom embed` writes its features, and `medloom compare` scores an image encoder."
        )


class PredictionTask(Task, Predictor[Model, In, Output], Generic[Model, In, Output, Score]):
    """A task with a prediction for each case. An instance serves one command or one validation."""

    embedding_cost: ClassVar[float] = 1
    """The time that it takes to embed a case's `overview`, relative to that of predicting it."""

    def __init__(self, models: Ensemble[Model], options: Options) -> None:
        super().__init__(models, options.modality)
        self.options = options

    # These constructors differ in where a text-prompted task gets its prompts from.

    @classmethod
    def for_prediction(
        cls, models: Ensemble[Model], options: Options, cases: Sequence[Case] = ()
    ) -> Self:
        return cls(models, options)

    @classmethod
    def for_scoring(
        cls, models: Ensemble[Model], options: Options, cases: Sequence[CheckedCase]
    ) -> Self:
        return cls(models, options)

    @classmethod
    def for_validation(cls, model: Model, data: TrainingData[Any]) -> Self:
        return cls(Ensemble([model]), Options())

    # Scoring

    def score_cases(self, cases: Sequence[Case], title: str = "") -> list[Score]:
        """Predicts and scores the cases. Every process must call it."""
        problems: list[Problem] = []
        scores = [score for _, score in self.each(self.score, cases, problems, title)]
        # The warnings were printed when the cases were checked.
        stop_at_errors(
            [problem for problem in problems if problem.severity == "error"], NOTHING_SCORED
        )
        return scores

    @abstractmethod
    def score(self, preprocessed: In, output: Output) -> Score:
        """Reduces one case's output to the values that the metrics need."""

    def fit_postprocessing(
        self, cases: Sequence[Case], scores: Sequence[Score]
    ) -> tuple[Sequence[Score], Tree]:
        """Returns the validation's scores after postprocessing, and the model's fields for it."""
        return scores, {}

    @abstractmethod
    def monitor(
        self, cases: Sequence[Case], scores: Sequence[Score]
    ) -> tuple[Scores, list[Scores]]:
        """Returns the metrics that a run logs, and a row of `validation.csv` for each case."""

    @abstractmethod
    def summarise(self, split: str, cases: Sequence[Case], scores: Sequence[Score]) -> Evaluation:
        """Computes all metrics, with their confidence intervals."""

    @abstractmethod
    def measure(self, cases: Sequence[Case], scores: Sequence[Score]) -> Measure:
        """Returns the function that scores any subset of the cases. It follows `summarise`."""

    @abstractmethod
    def tables(self, evaluation: Evaluation) -> list[Section]:
        """Returns the report's tables of metrics, the main one first."""

    @abstractmethod
    def figures(self, cases: Sequence[Case], scores: Sequence[Score]) -> list[Section]:
        """Returns the rest of the report. Only the first process calls it."""

    def training_example(self, case: Case) -> list[Section]:
        """Returns what a run without validation cases can show instead."""
        return []

    def values_by_label(self, scores: Sequence[Score]) -> dict[str, Array]:
        """Returns what `primary_metric` needs: for each label, a value for each case."""
        raise NotImplementedError

    # Output

    @staticmethod
    def describe_labels(data: TrainingData[Any]) -> Tree:
        """Returns the model's fields by which a prediction is compared with the training labels."""
        return {}

    @staticmethod
    def overview(model: LoadedModel, array: Array) -> Array:
        """Returns the view of a preprocessed case whose embedding says how typical it is."""
        return array

    def novelty_of(self, preprocessed: In) -> float | None:
        """Returns how unlike the first model's training scans a case is."""
        if not (typical := self.model.info.typical_features):
            return None
        [embedding] = self.model.embed([self.overview(self.model, preprocessed.array)])
        return novelty(embedding, typical)

    @abstractmethod
    def write(self, discovered: Discovered, folder: Path, sources: Sequence[str]) -> PredictResult:
        """Writes the predictions that `folder` still lacks. Failures are added to `discovered`."""

    @abstractmethod
    def to_python(self, image: Any, preprocessed: In, output: Output) -> Any:
        """Returns what `medloom.load(MODEL).predict(image)` gives for one case."""

    @cached_property
    def model_references(self) -> list[tuple[str, str]]:
        """Each model's path and checksum, by which its predictions lead back to it."""
        return [(str(folder.path), folder.file_digest()) for folder in self.models.folders]

    def request(self) -> list[object]:
        """Returns everything that determines a prediction, except for the scan."""
        options, digests = self.options, [model.digest() for model in self.models.members]
        models = " ".join([*digests, *["mirrored"] * options.tta])
        return [models, repr([*options.prompt]), options.multi_label, options.modality]


def input_state(case: Case) -> str:
    """Returns a digest that changes when a case's files change, or the way they are read."""
    return digest_of(file_states(case), case.modalities, case.orientation)
