"""What a case needs in order to be trained on or scored."""

from collections.abc import Sequence
from typing import Any

from medloom.data.cases import Case, Discovered
from medloom.data.checks import CheckedCase
from medloom.data.labels import Classes, Labels
from medloom.data.settings import DataSettings
from medloom.data.terms import Statement
from medloom.data.training_data import TrainingData
from medloom.io.model_folder import ModelInfo


class Target:
    """The ground truth of a task. This base class needs none, as in self-supervised learning."""

    noun = "an image"
    """What a usable case has, such as "a mask"."""
    missing = "there is no scan."
    """The message for data in which no case has it."""
    uses_masks = False

    @property
    def kind(self) -> str:
        """What is scored against it."""
        return "masks" if self.uses_masks else "labels"

    def is_in(self, case: Case) -> bool:
        return True

    def for_scoring(self) -> "Target":
        """Returns the target of `evaluate`, where that differs from the training target."""
        return self

    def split_sources(self, data: DataSettings) -> tuple[Sequence[Statement], DataSettings]:
        """Returns what the sources say about terms, and the settings of the remaining sources."""
        return (), data

    def read(self, discovered: Discovered) -> Discovered:
        """Completes the cases with targets that lie in separate files."""
        return discovered

    def labels(self, train: Sequence[CheckedCase], all_cases: Sequence[Case]) -> Labels:
        """Returns the labels that a model will have, or refuses data with nothing to learn."""
        return {}

    def identity(
        self, train: Sequence[CheckedCase], labels: Labels, classes: Classes
    ) -> list[object]:
        """Returns what a run's data digest covers beyond the scans and their masks."""
        return []

    def summary(self, data: TrainingData[Any], info: ModelInfo) -> dict[str, str]:
        """Returns the lines that `train` prints."""
        return {}
