"""A trial that is a logistic regression on the frozen encoder's features."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from medloom.commands.contestants import Candidate
from medloom.commands.training_cases import TrainingCases
from medloom.commands.training_data import fit_to_data
from medloom.commands.trials import Trials
from medloom.core.seeds import torch_seed
from medloom.data.checks import CheckedCase
from medloom.engine.hardware import Hardware
from medloom.io.model_folder import Task
from medloom.io.volume import Array
from medloom.methods import encoders
from medloom.tasks.probes import linear_probe


class Probing(Trials):
    def __init__(self, folder: Path, task: Task, scored: Sequence[CheckedCase]) -> None:
        super().__init__(folder, task, scored)
        self._features: dict[tuple[str, int | None], tuple[Array, Array, float]] = {}

    def how(self, candidate: Candidate) -> str:
        return "a linear probe"

    def _irrelevant(self, candidate: Candidate) -> set[str]:
        # A probe draws nothing, so the seed matters only to random weights.
        return super()._irrelevant(candidate) | ({"seed"} if candidate.init else set())

    def _adapt(
        self, candidate: Candidate, chosen: Sequence[CheckedCase], folder: Path
    ) -> tuple[dict[str, Array], float]:
        assert self.labelled is not None
        key = candidate.name, None if candidate.init else candidate.config.seed
        if key not in self._features:
            self._features[key] = self._embed(candidate, self.labelled)
        train, scored, embedding_s = self._features[key]
        began, wanted = time.perf_counter(), set(map(id, chosen))
        rows = [id(own) in wanted for own in self.labelled.train]
        cases = [own.case for own in chosen]
        patients = [case.patient_key for case in cases]
        found = linear_probe(train[rows], self.classes.truth(cases), patients, scored, self.classes)
        seconds = embedding_s + time.perf_counter() - began
        return dict(zip(self.classes.names, found.T, strict=True)), seconds

    def _embed(self, candidate: Candidate, labelled: TrainingCases) -> tuple[Array, Array, float]:
        config, hardware = candidate.config, Hardware.choose(candidate.config)
        training = fit_to_data(config, replace(labelled, val=self.scored), candidate.init)
        began = time.perf_counter()
        with torch.random.fork_rng([]), hardware.autocast():
            torch.manual_seed(torch_seed(config.seed, "weights"))
            network = hardware.place(training.first_network()[0]).eval()
            embedder = encoders.embedder_for(network, training.info)
            if candidate.init is None:
                encoders.estimate_batch_norm(embedder, training.data.train)
            train, scored = (
                encoders.features_of(embedder, part, "Embedding")
                for part in (training.data.train, training.data.val)
            )
        return train, scored, time.perf_counter() - began
