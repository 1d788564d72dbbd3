"""One candidate adapted on one fraction of the patients. A finished trial is kept on the disk."""

import hashlib
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from medloom.core.settings import Tree, flatten
from medloom.data.checks import CheckedCase
from medloom.data.labels import label_key
from medloom.data.splits import fraction_of_patients
from medloom.io.files import PathLike, UnusableFile, make_folder, read_json, write_json
from medloom.io.model_folder import ModelFolder
from medloom.io.volume import Array
from medloom.methods.settings import RunConfig
from medloom.tasks.base import Task
from medloom.tasks.bootstrap import Statistic
from medloom.training.cases import TrainingCases, select_training_cases
from medloom.training.config import configure
from medloom.training.request import Request

SCRATCH = "scratch"
MIN_PATIENTS = 5
FORMAT_VERSION = 2
"""It is part of a trial's name. Raise it when a setting's default, or a result, changes."""


@dataclass(frozen=True)
class Candidate:
    name: str
    config: RunConfig
    init: ModelFolder | None
    baseline: str
    """The name of the same network from random weights."""

    def changed(self, changes: Tree) -> "Candidate":
        return replace(self, config=self.config.changed(changes))


def candidates_for(
    models: Mapping[str, ModelFolder], recipe: PathLike, chosen: Mapping[str, Any]
) -> list[Candidate]:
    """Each baseline, then its models. Models of one network and preparation share a baseline."""
    groups: list[list[Candidate]] = []
    for name, model in models.items():
        config, _ = configure(Request.read(recipe, {**chosen, "init": name}), model)
        bare = config.changed({"init": None})
        group = next((own for own in groups if own[0].config == bare), None)
        if group is None:
            baseline = f"{SCRATCH} ({name})" if groups else SCRATCH
            groups.append(group := [Candidate(baseline, bare, None, baseline)])
        group.append(
            Candidate(f"./{name}" if name == SCRATCH else name, config, model, group[0].name)
        )
    return [own for group in groups for own in group]


@dataclass(frozen=True)
class Outcome:
    by_label: dict[str, list[float | None]]
    """Each scored case's probability or, for masks, its Dice."""
    patients: int
    minutes: float


class Trials(ABC):
    def __init__(
        self, folder: Path, task: type[Task], first: Candidate, scored: Sequence[CheckedCase]
    ) -> None:
        assert task.primary_metric
        self.folder, self.task, self.scored = folder, task, scored
        self.labelled = select_training_cases(first.config, first.init)
        self.metric = task.primary_metric([entry.case for entry in scored], self.labelled.classes)
        self._init_digests: dict[str, str | None] = {}

    @abstractmethod
    def how(self, candidate: Candidate) -> str:
        """Names the way of adapting, in a few words."""

    @abstractmethod
    def _adapt(
        self, candidate: Candidate, chosen: Sequence[CheckedCase], folder: Path
    ) -> tuple[dict[str, Array], float]:
        """Returns the scored cases' values by label, and the seconds that the trial took."""

    def _matters(self, candidate: Candidate, key: str) -> bool:
        """Whether a setting changes an outcome. The chosen cases stand for the data's settings."""
        is_fixed = candidate.config.resume_rule(key).is_strict
        return (is_fixed or key == "micro_batch_size") and not key.startswith("data.")

    def outcome(self, candidate: Candidate, fraction: float, repeat: int) -> Outcome:
        """Each repeat has its own initial weights and patients, the same for all candidates."""
        seed, train = candidate.config.seed + repeat, self.labelled.train
        candidate = candidate.changed(
            {"seed": seed, "data": {"train_share": fraction, "share_seed": seed}}
        )
        ids = set(map(id, fraction_of_patients([entry.case for entry in train], fraction, seed)))
        chosen = [entry for entry in train if id(entry.case) in ids]
        folder = self.folder / self._name(candidate, fraction, replace(self.labelled, train=chosen))
        try:
            return Outcome(**read_json(folder / "outcome.json"))
        except (UnusableFile, TypeError):
            make_folder(self.folder)
        by_label, seconds = self._adapt(candidate, chosen, folder)
        outcome = Outcome(
            {
                name: [None if math.isnan(value) else value for value in values.tolist()]
                for name, values in by_label.items()
            },
            len({entry.case.patient_key for entry in chosen}),
            seconds / 60,
        )
        write_json(folder / "outcome.json", vars(outcome))
        return outcome

    def _name(self, candidate: Candidate, fraction: float, cases: TrainingCases) -> str:
        """It ends in a digest of all that the outcome depends on, so no stale one is used."""
        if candidate.name not in self._init_digests:
            self._init_digests[candidate.name] = candidate.init.digest() if candidate.init else None
        # Without the defaults, so that a release that adds a setting still finds the trial.
        changed = flatten(candidate.config.model_dump(mode="json", exclude_defaults=True))
        settings = {key: value for key, value in changed.items() if self._matters(candidate, key)}
        scored = [(c.stats.digest, c.stats.mask_digest, c.labels) for c in self.scored]
        patients = [entry.case.patient for entry in cases.train]
        inputs = [self._init_digests[candidate.name], self.labelled.digest(), cases.digest()]
        key = json.dumps([FORMAT_VERSION, self.how(candidate), settings, inputs, patients, scored])
        title = "-".join(re.findall(r"[A-Za-z0-9]+", candidate.name))[-40:].lstrip("-")
        return f"{title}_{fraction:g}_{hashlib.sha256(key.encode()).hexdigest()[:10]}"

    def statistic(self, outcome: Outcome) -> Statistic:
        return self.metric.statistic(
            {label_key(name): np.array(values, float) for name, values in outcome.by_label.items()}
        )

    def caveat(self) -> tuple[bool, str | None]:
        """Returns whether the scored patients are too few for a verdict, and what to warn of."""
        if len(set(self.metric.patients)) < MIN_PATIENTS:
            return True, f"fewer than {MIN_PATIENTS} patients are scored, too few for a verdict."
        return self.metric.caveat()
