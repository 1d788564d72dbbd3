"""The trials of `compare`. Each adapts one candidate on one subset of the labelled patients.

The adaptation is fine-tuning or a linear probe. A finished trial is kept on disk.
"""

import hashlib
import json
import math
import re
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from medloom.comparison.candidates import Candidate
from medloom.comparison.subsets import Subset
from medloom.core.errors import UserError
from medloom.core.results import format_size
from medloom.core.seeds import torch_seed
from medloom.core.settings import flatten, unflatten
from medloom.data.cache import file_states
from medloom.data.checks import CheckedCase
from medloom.data.labels import label_key
from medloom.engine.batches import UNKNOWN_STEPS
from medloom.engine.hardware import Hardware
from medloom.inference.model import Ensemble, LoadedModel
from medloom.inference.predictor import embed_cached
from medloom.io.files import UnusableFile, make_folder, read_json, write_json
from medloom.io.run_folder import RunFolder
from medloom.io.volume import Array
from medloom.methods.loading import load_model
from medloom.tasks.base import Options, PredictionTask, Task
from medloom.tasks.embedding.probes import estimate_batch_norm
from medloom.tasks.intervals import MIN_PATIENTS, Estimate
from medloom.training.cases import (
    TrainingCases,
    build_training,
    fit_preprocessor,
    select_training_cases,
)
from medloom.training.run import TrainingJob

MIN_SEEDS = 3
"""Fewer seeds cannot estimate the variance between runs well enough for a verdict."""
KEPT_ON_RESUME = {"data.split_version", "data.dicom_intensities", "preparation.window_per_channel"}
CHOSEN_BY_THE_RUN = {"adapt", "adaptation", "freeze"}
FORMAT_VERSION = 3
"""It is part of a trial's name. Raise it when a setting's default, or a result, changes."""


@dataclass(frozen=True)
class Outcome:
    by_label: dict[str, list[float | None]]
    """Each scored case's probability or, for segmentation, its Dice score."""
    patients: int
    minutes: float
    input_size: str
    """The size of the encoder's input."""
    parameters: int
    """The number of the encoder's parameters."""
    adapt: str


class Adapted(NamedTuple):
    by_label: dict[str, Array]
    """The scored cases' values."""
    seconds: float
    model: LoadedModel
    adapt: str


class Trials(ABC):
    default_seeds: ClassVar[Sequence[int]]
    """The numbers of seeds to try in turn, for as long as there is a verdict."""

    def __init__(
        self, folder: Path, task: type[Task], first: Candidate, scored: Sequence[CheckedCase]
    ) -> None:
        assert task.primary_metric
        self.folder, self.task, self.scored = folder, task, scored
        self.labelled = select_training_cases(first.config, first.init)
        self.metric = task.primary_metric([entry.case for entry in scored], self.labelled.classes)
        self._init_digests: dict[str, str | None] = {}

    @abstractmethod
    def describe(self, candidate: Candidate) -> str:
        """Describes the adaptation in a few words."""

    @abstractmethod
    def _adapt(
        self, candidate: Candidate, subset: Sequence[CheckedCase], folder: Path
    ) -> Adapted: ...

    def _affects_outcome(self, candidate: Candidate, key: str) -> bool:
        """Returns whether a setting affects an outcome. The cases stand in for data settings."""
        is_fixed = candidate.config.resume_rule(key).is_strict
        return (is_fixed or key == "micro_batch_size") and not key.startswith("data.")

    def outcome(self, candidate: Candidate, size: Subset, repeat: int) -> Outcome:
        """Each repeat has its own initial weights and patients, the same for all candidates."""
        seed, train = candidate.config.seed + repeat, self.labelled.train
        candidate = candidate.changed({"seed": seed, "data": size.data_settings(seed)})
        ids = set(map(id, size.choose([entry.case for entry in train], seed)))
        subset = [entry for entry in train if id(entry.case) in ids]
        folder = self.folder / self._name(
            candidate, size.fraction, replace(self.labelled, train=subset)
        )
        try:
            return Outcome(**read_json(folder / "outcome.json"))
        except (UnusableFile, TypeError):
            make_folder(self.folder)
        by_label, seconds, model, adapt = self._adapt(candidate, subset, folder)
        stored = {
            name: [None if math.isnan(value) else value for value in values.tolist()]
            for name, values in by_label.items()
        }
        images, encoder = model.info.settings.get("images"), model.encoder.module
        outcome = Outcome(
            stored,
            patients=len({entry.case.patient_key for entry in subset}),
            minutes=seconds / 60,
            input_size=format_size((images["size"],) * 2 if images else model.input_shape),
            parameters=sum(weight.numel() for weight in encoder.parameters()),
            adapt=adapt,
        )
        write_json(folder / "outcome.json", vars(outcome))
        return outcome

    def _name(self, candidate: Candidate, fraction: float, cases: TrainingCases) -> str:
        """The name ends in a checksum of all the trial's inputs, so no stale outcome is used."""
        if candidate.name not in self._init_digests:
            self._init_digests[candidate.name] = candidate.init.digest() if candidate.init else None
        # Defaults are left out, so that a release that adds a setting still finds the trial.
        changed = flatten(candidate.config.model_dump(mode="json", exclude_defaults=True))
        settings = {
            key: value for key, value in changed.items() if self._affects_outcome(candidate, key)
        }
        scored = [(c.stats.digest, c.stats.mask_digest, c.labels) for c in self.scored]
        patients = [entry.case.patient for entry in cases.train]
        inputs = [self._init_digests[candidate.name], self.labelled.digest(), cases.digest()]
        if candidate.config.may_use_unlabelled:
            inputs += (repr(file_states(case)) for case in cases.unlabelled)
        key = json.dumps(
            [FORMAT_VERSION, self.describe(candidate), settings, inputs, patients, scored]
        )
        title = "-".join(re.findall(r"[A-Za-z0-9]+", candidate.name))[-40:].lstrip("-")
        return f"{title}_{fraction:g}_{hashlib.sha256(key.encode()).hexdigest()[:10]}"

    def estimate(self, outcome: Outcome) -> Estimate:
        result = self.metric.estimate(
            {label_key(name): np.array(values, float) for name, values in outcome.by_label.items()}
        )
        if result is None:
            raise UserError(f"no {self.metric.title} is defined on the held-out cases. Check them.")
        return result

    def caveat(self) -> str | None:
        if len(set(self.metric.patients)) < MIN_PATIENTS:
            return f"fewer than {MIN_PATIENTS} patients are scored, too few for a verdict."
        return self.metric.caveat()


class FineTuning(Trials):
    """A trial is a whole run of the recipe, which resumes like any other."""

    default_seeds = (1, MIN_SEEDS)

    def describe(self, candidate: Candidate) -> str:
        config = candidate.config
        frozen = f", with the {config.freeze} frozen" if config.freeze else ""
        length = f"{config.steps:,} steps" if config.steps else f"{config.minutes:g} minutes"
        return f"{length} of {config.recipe}{frozen}"

    def _adapt(self, candidate: Candidate, subset: Sequence[CheckedCase], folder: Path) -> Adapted:
        run, config = RunFolder(folder / "run"), candidate.config
        if saved := run.saved_settings():  # an earlier release may have begun the trial
            kept = {key: value for key, value in flatten(saved).items() if key in KEPT_ON_RESUME}
            config = config.changed(unflatten(kept))
            config = config.changed({key: saved[key] for key in saved.keys() & CHOSEN_BY_THE_RUN})
        # The comparison scores the model itself, so the run's own validation is kept short.
        brief = {
            "validate_every": config.steps or UNKNOWN_STEPS,
            "validation_cases": self.metric.validation_cases,
        }
        config = config.changed(
            {key: value for key, value in brief.items() if getattr(config, key) == "auto"}
        )
        # A calibration would be fitted on the very cases that rank the models.
        config = config.changed({"postprocessing": "none"})
        started = time.time()
        TrainingJob(config, candidate.init, run, started).launch(config.devices, nodes=1)
        shutil.rmtree(run.checkpoints, ignore_errors=True)
        times = [line["time"] for line in run.read_metrics()]
        seconds = times[-1] - started  # which includes caching features and pseudo-labelling
        if saved:  # the median step time is used, so that the pause does not count
            seconds = float(np.median(np.diff(times))) * len(times) if times[1:] else 0.0
        assert issubclass(self.task, PredictionTask)
        models = Ensemble([load_model(run.model, config.device, config.precision)])
        task = self.task.for_scoring(models, Options(), self.scored)
        values = task.values_by_label(task.score_cases(self.metric.cases, "Scoring"))
        adapt = (run.saved_settings() or {}).get("adapt", "fine-tune")
        return Adapted(values, seconds, models.first, adapt)


_Embedded = tuple[Array, Array, float, LoadedModel]
"""The features of the training and the scored cases, the seconds they took, and their model."""


class Probing(Trials):
    """A trial is a logistic or ridge regression on the frozen encoder's features."""

    default_seeds = (5,)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._features: dict[tuple[str, int | None], _Embedded] = {}

    def describe(self, candidate: Candidate) -> str:
        return "a linear probe"

    def _affects_outcome(self, candidate: Candidate, key: str) -> bool:
        # A linear probe is deterministic, so the seed matters only to random weights.
        return super()._affects_outcome(candidate, key) and not (key == "seed" and candidate.init)

    def _adapt(self, candidate: Candidate, subset: Sequence[CheckedCase], folder: Path) -> Adapted:
        key = candidate.name, None if candidate.init else candidate.config.seed
        if key not in self._features:
            self._features[key] = self._embed(candidate)
        train, scored, embedding_s, model = self._features[key]
        started, ids = time.perf_counter(), set(map(id, subset))
        rows = [id(entry) in ids for entry in self.labelled.train]
        values = self.metric.probe(train[rows], [entry.case for entry in subset], scored)
        return Adapted(values, embedding_s + time.perf_counter() - started, model, "probe")

    def _embed(self, candidate: Candidate) -> _Embedded:
        config, init = candidate.config, candidate.init
        cases, hardware = replace(self.labelled, val=self.scored), Hardware.choose(config)
        training = build_training(*fit_preprocessor(config, cases, init), init)
        started, data = time.perf_counter(), training.data
        with torch.random.fork_rng([]), hardware.autocast():
            torch.manual_seed(torch_seed(config.seed, "weights"))
            model = training.as_model(hardware.place(training.first_network()[0]).eval())
            if init is None:
                estimate_batch_norm(model, data.train)
            train, scored = (
                embed_cached(model, part, "Embedding") for part in (data.train, data.val)
            )
        return train, scored, time.perf_counter() - started, model
