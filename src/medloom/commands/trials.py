"""One contestant adapted on one share of the patients. A finished trial is kept on the disk."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from medloom.commands import resuming
from medloom.commands.contestants import Candidate
from medloom.commands.training_cases import TrainingCases, select_cases
from medloom.core.errors import UserError
from medloom.core.settings import flatten
from medloom.data.checks import CheckedCase
from medloom.data.classes import Classes
from medloom.data.labels import label_key
from medloom.data.splits import fraction_of_patients
from medloom.io.files import UnusableFile, make_folder, read_json, write_json
from medloom.io.model_folder import Task
from medloom.io.volume import Array
from medloom.tasks.intervals import Statistic, mean_over_labels
from medloom.tasks.label_metrics import CLASS_METRICS, Predictions, scorable

LEAST_PATIENTS = 5
FORMAT_VERSION = 1
"""Of a trial's file. It is part of the trial's name, so another release computes it again."""
UNNAMED_DEFAULTS = {
    "data.fold": None,
    "images.fit": "squash",
    "images.resampling": "bilinear",
    "optimizer.muon.decay_scale": 4,
    "optimizer.muon.lr_scale": 6,
    "preparation.intensity": None,
    "schedule.counts_from_one": False,
    "schedule.ends_after_last_step": False,
}
"""Left out of a trial's name, or stored trials that lack these settings would not be found."""


@dataclass(frozen=True)
class Outcome:
    by_label: dict[str, list[float | None]]
    """Each scored case's probability or, for masks, its Dice."""
    patients: int
    minutes: float


class Trials(ABC):
    def __init__(self, folder: Path, task: Task, scored: Sequence[CheckedCase]) -> None:
        self.folder, self.task, self.scored = folder, task, scored
        self.metric = "dice" if task == "masks" else "auroc"
        self.labelled: TrainingCases | None = None
        self._digests: dict[str, str | None] = {}

    @abstractmethod
    def how(self, candidate: Candidate) -> str:
        """The way of adapting, in a few words."""

    @abstractmethod
    def _adapt(
        self, candidate: Candidate, chosen: Sequence[CheckedCase], folder: Path
    ) -> tuple[dict[str, Array], float]:
        """The scored cases' values by label, and the seconds that the trial cost."""

    def _irrelevant(self, candidate: Candidate) -> set[str]:
        """Settings that do not change an outcome; the data's are told by the chosen cases."""
        return resuming.FREE - {"micro_batch_size"}

    def outcome(self, candidate: Candidate, share: float, repeat: int) -> Outcome:
        """A repeat has its own first weights and its own patients, alike for all contestants."""
        seed = candidate.config.seed + repeat
        everything = self.labelled = self.labelled or select_cases(
            candidate.config, candidate.init.info if candidate.init else None
        )
        if self.task == "labels":
            self._check_scorable()
        candidate = candidate.changed(
            {"seed": seed, "data": {"train_share": share, "share_seed": seed}}
        )
        cases = set(
            map(id, fraction_of_patients([own.case for own in everything.train], share, seed))
        )
        chosen = [own for own in everything.train if id(own.case) in cases]
        folder = self.folder / self._name(candidate, share, replace(everything, train=chosen))
        try:
            return Outcome(**read_json(folder / "outcome.json"))
        except (UnusableFile, TypeError):
            make_folder(self.folder)
        by_label, seconds = self._adapt(candidate, chosen, folder)
        outcome = Outcome(
            {name: np.where(np.isnan(own), None, own).tolist() for name, own in by_label.items()},  # type: ignore[call-overload]
            len({own.case.patient_key for own in chosen}),
            seconds / 60,
        )
        write_json(folder / "outcome.json", vars(outcome))
        return outcome

    def _name(self, candidate: Candidate, share: float, cases: TrainingCases) -> str:
        """It ends in a digest of all that the outcome depends on, so no stale one is used."""
        assert self.labelled is not None
        if candidate.name not in self._digests:
            self._digests[candidate.name] = candidate.init.digest() if candidate.init else None
        irrelevant = self._irrelevant(candidate)
        settings = {
            key: value
            for key, value in flatten(candidate.config.tree()).items()
            if key not in irrelevant and not key.startswith("data.")
            if (key, value) not in UNNAMED_DEFAULTS.items()
        }
        scored = [(own.stats.digest, own.stats.mask_digest, own.labels) for own in self.scored]
        patients = [own.case.patient for own in cases.train]
        inputs = [self._digests[candidate.name], self.labelled.digest(), cases.digest(), patients]
        key = json.dumps([FORMAT_VERSION, self.how(candidate), settings, inputs, scored])
        title = "-".join(re.findall(r"[A-Za-z0-9]+", candidate.name))[-40:].lstrip("-")
        return f"{title}_{share:g}_{hashlib.sha256(key.encode()).hexdigest()[:10]}"

    def statistic(self, outcome: Outcome) -> Statistic:
        """The metric, for any resample of the scored cases."""
        values = {label_key(name): np.array(own, float) for name, own in outcome.by_label.items()}
        if self.task == "masks":
            return mean_over_labels(np.stack([*values.values()], axis=1))
        # A finding that none of the chosen patients has is not learnt, and scores as chance.
        unlearnt = np.zeros(len(self.scored))
        columns = [values.get(label_key(name), unlearnt) for name in self.classes.names]
        predictions = Predictions(self.classes, np.stack(columns, axis=1), self._truth)
        return lambda weights: predictions.scores(weights)[:, 0, CLASS_METRICS.index("auroc")]

    @property
    def classes(self) -> Classes:
        assert self.labelled is not None
        return self.labelled.classes

    @cached_property
    def _truth(self) -> Array:
        return self.classes.truth([own.case for own in self.scored])

    def _check_scorable(self) -> None:
        if not scorable(self._truth).any():
            raise UserError(
                "the held-out cases are all of one class, so no AUROC is defined. "
                "Give a table whose `split` column holds out some of each."
            )

    def thinness(self) -> tuple[bool, str | None]:
        """Whether the scored patients are too few for any verdict, and what to warn of."""
        patients = [own.case.patient_key for own in self.scored]
        if len(set(patients)) < LEAST_PATIENTS:
            return True, f"fewer than {LEAST_PATIENTS} patients are scored, too few for a verdict."
        if self.task == "masks":
            return False, None
        truth = Predictions(self.classes, self._truth, self._truth)
        return truth.too_thin(patients), truth.caveat(patients)
