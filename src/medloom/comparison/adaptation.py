"""The two ways in which `compare` adapts an encoder: fine-tuning, and a linear probe."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from medloom.comparison.trials import Candidate, Trials
from medloom.core.seeds import torch_seed
from medloom.data.checks import CheckedCase
from medloom.engine.hardware import Hardware
from medloom.inference.model import Ensemble
from medloom.inference.predictor import embed_cached
from medloom.io.run_folder import RunFolder
from medloom.io.volume import Array
from medloom.methods.loading import load_model
from medloom.tasks.base import Options, PredictionTask
from medloom.tasks.embedding.probes import estimate_batch_norm
from medloom.training.cases import build_training, fit_preprocessor
from medloom.training.run import run_training


class FineTuning(Trials):
    """A trial is a whole run of the recipe, which resumes like any other."""

    def how(self, candidate: Candidate) -> str:
        config = candidate.config
        frozen = f", with the {config.freeze} frozen" if config.freeze else ""
        return f"{config.steps:,} steps of {config.recipe}{frozen}"

    def _adapt(
        self, candidate: Candidate, chosen: Sequence[CheckedCase], folder: Path
    ) -> tuple[dict[str, Array], float]:
        run, config = RunFolder(folder / "run"), candidate.config
        # The comparison scores the model itself, so the run's own validation is kept short.
        brief = {"validate_every": config.steps, "validation_cases": self.metric.validation_cases}
        config = config.changed(
            {key: value for key, value in brief.items() if getattr(config, key) == "auto"}
        )
        run_training(config, candidate.init, run, time.time(), config.devices, nodes=1)
        shutil.rmtree(run.checkpoints, ignore_errors=True)
        # The median step stands for all, so that a pause between two calls does not count.
        gaps = np.diff([line["time"] for line in run.read_metrics()])
        seconds = float(np.median(gaps)) * (len(gaps) + 1) if len(gaps) else 0.0
        assert issubclass(self.task, PredictionTask)
        models = Ensemble([load_model(run.model, config.device, config.precision)])
        task = self.task.for_scoring(models, Options(), self.scored)
        return task.values_by_label(task.score_cases(self.metric.cases, "Scoring")), seconds


class Probing(Trials):
    """A trial is a logistic regression on the frozen encoder's features."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._features: dict[tuple[str, int | None], tuple[Array, Array, float]] = {}

    def how(self, candidate: Candidate) -> str:
        return "a linear probe"

    def _matters(self, candidate: Candidate, key: str) -> bool:
        # A probe draws nothing, so the seed matters only to random weights.
        return super()._matters(candidate, key) and not (key == "seed" and candidate.init)

    def _adapt(
        self, candidate: Candidate, chosen: Sequence[CheckedCase], folder: Path
    ) -> tuple[dict[str, Array], float]:
        key = candidate.name, None if candidate.init else candidate.config.seed
        if key not in self._features:
            self._features[key] = self._embed(candidate)
        train, scored, embedding_s = self._features[key]
        began, ids = time.perf_counter(), set(map(id, chosen))
        rows = [id(entry) in ids for entry in self.labelled.train]
        cases, classes = [entry.case for entry in chosen], self.labelled.classes
        patients, probe = [case.patient_key for case in cases], type(self.metric).linear_probe
        assert probe
        probabilities = probe(train[rows], classes.truth(cases), patients, scored, classes)
        seconds = embedding_s + time.perf_counter() - began
        return dict(zip(classes.names, probabilities.T, strict=True)), seconds

    def _embed(self, candidate: Candidate) -> tuple[Array, Array, float]:
        config, init = candidate.config, candidate.init
        cases, hardware = replace(self.labelled, val=self.scored), Hardware.choose(config)
        training = build_training(*fit_preprocessor(config, cases, init), init)
        began, data = time.perf_counter(), training.data
        with torch.random.fork_rng([]), hardware.autocast():
            torch.manual_seed(torch_seed(config.seed, "weights"))
            model = training.as_model(hardware.place(training.first_network()[0]).eval())
            if init is None:
                estimate_batch_norm(model, data.train)
            train, scored = (
                embed_cached(model, part, "Embedding") for part in (data.train, data.val)
            )
        return train, scored, time.perf_counter() - began
