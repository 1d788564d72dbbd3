"""What gives a command's labels: classifiers' own heads, or the user's prompts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from medloom.commands.case_features import results_by_case
from medloom.commands.ensemble import Ensemble
from medloom.commands.open_model import OpenModel
from medloom.commands.prompting import ask, own_prompts
from medloom.data.cases import Case, Problem
from medloom.data.classes import Classes
from medloom.io.volume import Array
from medloom.tasks.classifier import Classifier
from medloom.tasks.mirroring import mean_labels
from medloom.tasks.prompts import Prompt

Inputs = dict[OpenModel, Array]
"""One case, as each model that has a say on it takes it."""


@dataclass(frozen=True)
class Labeller:
    models: Ensemble
    classes: Classes
    heads: dict[OpenModel, Callable[[Sequence[Array]], Array]]
    """From the features of N cases to their (N, classes) probabilities."""

    @classmethod
    def of(
        cls, models: Ensemble, prompts: Sequence[Prompt] = (), multi_label: bool = False
    ) -> "Labeller":
        """Without prompts, an image-text model is asked for the labels of its training table."""
        first = models.first
        if isinstance(first.network, Classifier):
            classes = Classes(tuple(first.info.labels.values()), first.network.multi_label)
            networks: dict[OpenModel, Any] = {own: own.network for own in models.members}
            return cls(models, classes, {own: networks[own].probabilities for own in networks})
        if not prompts:
            prompts, multi_label = own_prompts(first), multi_label or first.settings.multi_label
        asked = {own: ask(own, prompts, multi_label) for own in models.members}
        return cls(models, asked[first].classes, {own: asked[own].probabilities for own in asked})

    def by_case(
        self, cases: Sequence[Case], problems: list[Problem], modality: str | None = None
    ) -> Iterator[tuple[Case, Array]]:
        """The probabilities of those that can be read."""

        def read(case: Case, found: list[Problem]) -> Inputs:
            members = self.models.members_for(case)
            return {own: own.read_input(case, found, modality) for own in members}

        return results_by_case(self.models.first.info, read, self, cases, problems, "Predicting")

    def __call__(self, cases: Sequence[Inputs]) -> list[Array]:
        """Each one's mean probabilities."""
        rows = {
            member: iter(self._of_member(member, [own[member] for own in cases if member in own]))
            for member in self.heads
        }
        return [np.mean([next(rows[member]) for member in own], axis=0) for own in cases]

    def _of_member(self, member: OpenModel, inputs: Sequence[Array]) -> list[Array]:
        def probabilities(views: Sequence[Array]) -> list[Array]:
            return [self.heads[member]([own])[0] for own in member.features(views)]

        plain, classes = probabilities(inputs), self.classes
        if not self.models.tta:
            return plain
        axis = member.info.sideways_axis + 1
        pairs = zip(
            plain, probabilities([np.flip(own, axis).copy() for own in inputs]), strict=True
        )
        return [mean_labels(*own, classes.names, classes.multi_label) for own in pairs]
