"""One contestant adapted on one share of the patients. A finished trial is kept on the disk."""

import hashlib
import json
import re
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from medloom.commands import resuming
from medloom.commands.contestants import Contestant
from medloom.commands.label_evaluation import predictions_of_model
from medloom.commands.mask_evaluation import dice_by_label
from medloom.commands.mask_sources import FromModel
from medloom.commands.open_model import OpenModel
from medloom.commands.train import run_training
from medloom.commands.training_cases import TrainingCases, select_cases
from medloom.commands.training_data import fit_to_data
from medloom.core.errors import UserError
from medloom.core.seeds import torch_seed
from medloom.core.settings import flatten
from medloom.data.classes import Classes
from medloom.data.labels import label_key
from medloom.data.splits import share_of_patients
from medloom.data.survey import CheckedCase
from medloom.engine.hardware import Hardware
from medloom.io.files import UnusableFile, make_folder, read_json, write_json
from medloom.io.model_folder import Task
from medloom.io.run_folder import RunFolder
from medloom.io.volume import Array
from medloom.methods import encoders
from medloom.tasks.intervals import Statistic, mean_over_labels
from medloom.tasks.label_metrics import CLASS_METRICS, Predictions
from medloom.tasks.probes import linear_probe

LEAST_PATIENTS = 5
FORMAT_VERSION = 1
"""Of a trial's file. It is part of the trial's name, so another release computes it again."""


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
        self._labelled: TrainingCases | None = None
        self._digests: dict[str, str | None] = {}

    @abstractmethod
    def how(self, contestant: Contestant) -> str:
        """The way of adapting, in a few words."""

    @abstractmethod
    def _adapt(
        self, contestant: Contestant, chosen: Sequence[CheckedCase], folder: Path
    ) -> tuple[dict[str, Array], float]:
        """The scored cases' values by label, and the seconds that the trial cost."""

    def _irrelevant(self, contestant: Contestant) -> set[str]:
        """Settings that do not change an outcome; the data's are told by the chosen cases."""
        return resuming.FREE - {"micro_batch_size"}

    def outcome(self, contestant: Contestant, share: float, repeat: int) -> Outcome:
        """A repeat has its own first weights and its own patients, alike for all contestants."""
        seed = contestant.config.seed + repeat
        everything = self._labelled = self._labelled or select_cases(
            contestant.config, contestant.init.info if contestant.init else None
        )
        if self.task == "labels":
            self._check_scorable()
        contestant = contestant.changed(
            {"seed": seed, "data": {"train_share": share, "share_seed": seed}}
        )
        cases = set(map(id, share_of_patients([own.case for own in everything.train], share, seed)))
        chosen = [own for own in everything.train if id(own.case) in cases]
        folder = self.folder / self._name(contestant, share, replace(everything, train=chosen))
        try:
            return Outcome(**read_json(folder / "outcome.json"))
        except (UnusableFile, TypeError):
            make_folder(self.folder)
        by_label, seconds = self._adapt(contestant, chosen, folder)
        outcome = Outcome(
            {name: np.where(np.isnan(own), None, own).tolist() for name, own in by_label.items()},  # type: ignore[call-overload]
            len({own.case.patient_key for own in chosen}),
            seconds / 60,
        )
        write_json(folder / "outcome.json", vars(outcome))
        return outcome

    def _name(self, contestant: Contestant, share: float, cases: TrainingCases) -> str:
        """It ends in a digest of all that the outcome depends on, so no stale one is used."""
        assert self._labelled is not None
        if contestant.name not in self._digests:
            self._digests[contestant.name] = contestant.init.digest() if contestant.init else None
        irrelevant = self._irrelevant(contestant)
        settings = {
            key: value
            for key, value in flatten(contestant.config.tree()).items()
            if key not in irrelevant and not key.startswith("data.")
        }
        scored = [(own.facts.digest, own.facts.mask_digest, own.labels) for own in self.scored]
        patients = [own.case.patient for own in cases.train]
        inputs = [self._digests[contestant.name], self._labelled.digest(), cases.digest(), patients]
        key = json.dumps([FORMAT_VERSION, self.how(contestant), settings, inputs, scored])
        title = "-".join(re.findall(r"[A-Za-z0-9]+", contestant.name))[-40:].lstrip("-")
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
        assert self._labelled is not None
        return self._labelled.classes

    @cached_property
    def _truth(self) -> Array:
        return self.classes.truth([own.case for own in self.scored])

    def _check_scorable(self) -> None:
        if not ((self._truth == 1).any(0) & (self._truth == 0).any(0)).any():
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


class FineTuning(Trials):
    """A whole run of the recipe, which goes on from its checkpoint like any other."""

    def how(self, contestant: Contestant) -> str:
        config = contestant.config
        frozen = f", with the {config.freeze} frozen" if config.freeze else ""
        return f"{config.steps:,} steps of {config.recipe}{frozen}"

    def _adapt(
        self, contestant: Contestant, chosen: Sequence[CheckedCase], folder: Path
    ) -> tuple[dict[str, Array], float]:
        run, config = RunFolder(folder / "run"), contestant.config
        # The comparison scores the model itself, so the run's own validation is kept short.
        brief = {
            "validate_every": config.steps,
            "validation_cases": 1 if self.task == "masks" else 64,
        }
        config = config.changed(
            {key: value for key, value in brief.items() if getattr(config, key) == "auto"}
        )
        run_training(config, contestant.init, run, time.time())
        shutil.rmtree(run.checkpoints, ignore_errors=True)
        # The usual step stands for all, so that a pause between two calls does not count.
        gaps = np.diff([line["time"] for line in run.read_metrics()])
        seconds = float(np.median(gaps)) * (len(gaps) + 1) if len(gaps) else 0.0
        model = OpenModel(run.model, config.device, config.precision)
        if self.task == "labels":
            found = predictions_of_model(model, [own.case for own in self.scored])
            return dict(zip(found.classes.names, found.probabilities.T, strict=True)), seconds
        dices = [dice_by_label(case, FromModel(model)(case)) for case in self.scored]
        names = {name: None for own in dices for name in own}
        return {name: np.array([own.get(name, np.nan) for own in dices]) for name in names}, seconds


class Probing(Trials):
    """A logistic regression on the frozen encoder's features."""

    def __init__(self, folder: Path, task: Task, scored: Sequence[CheckedCase]) -> None:
        super().__init__(folder, task, scored)
        self._features: dict[tuple[str, int | None], tuple[Array, Array, float]] = {}

    def how(self, contestant: Contestant) -> str:
        return "a linear probe"

    def _irrelevant(self, contestant: Contestant) -> set[str]:
        # A probe draws nothing, so the seed matters only to random weights.
        return super()._irrelevant(contestant) | ({"seed"} if contestant.init else set())

    def _adapt(
        self, contestant: Contestant, chosen: Sequence[CheckedCase], folder: Path
    ) -> tuple[dict[str, Array], float]:
        assert self._labelled is not None
        key = contestant.name, None if contestant.init else contestant.config.seed
        if key not in self._features:
            self._features[key] = self._embed(contestant, self._labelled)
        train, scored, embedding_s = self._features[key]
        began, wanted = time.perf_counter(), set(map(id, chosen))
        rows = [id(own) in wanted for own in self._labelled.train]
        cases = [own.case for own in chosen]
        patients = [case.patient_key for case in cases]
        found = linear_probe(train[rows], self.classes.truth(cases), patients, scored, self.classes)
        seconds = embedding_s + time.perf_counter() - began
        return dict(zip(self.classes.names, found.T, strict=True)), seconds

    def _embed(self, contestant: Contestant, labelled: TrainingCases) -> tuple[Array, Array, float]:
        config, hardware = contestant.config, Hardware.choose(contestant.config)
        training = fit_to_data(config, replace(labelled, val=self.scored), contestant.init)
        began = time.perf_counter()
        with torch.random.fork_rng([]), hardware.autocast():
            torch.manual_seed(torch_seed(config.seed, "weights"))
            network = hardware.place(training.first_network()[0]).eval()
            embedder = encoders.embedder_for(network, training.info)
            if contestant.init is None:
                encoders.estimate_batch_norm(embedder, training.data.train)
            train, scored = (
                encoders.features_of(embedder, part, "Embedding")
                for part in (training.data.train, training.data.val)
            )
        return train, scored, time.perf_counter() - began
