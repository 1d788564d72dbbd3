"""What each process of a run does, once the command has checked and prepared everything."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from medloom.commands.wording import with_interval
from medloom.core import ranks
from medloom.core.console import note
from medloom.core.settings import Tree, resolved
from medloom.engine import loop
from medloom.engine.hardware import Hardware
from medloom.engine.learner import Learner
from medloom.engine.length import timed_length
from medloom.engine.method import Scores
from medloom.io.files import write_json, write_text
from medloom.io.model_folder import ModelFolder
from medloom.io.run_folder import RunFolder
from medloom.io.tables import write_csv
from medloom.io.yaml_files import to_yaml
from medloom.methods.settings import RunConfig
from medloom.methods.training import Training
from medloom.report.model_card import model_card
from medloom.report.run_report import write_run_report
from medloom.tasks.intervals import estimate


@dataclass(frozen=True)
class TrainingJob:
    training: Training[Any]
    config: RunConfig
    """All resolved, but for the length of a new run that has `minutes`."""
    hardware: Hardware
    run: RunFolder
    inputs: Tree
    split_rows: Sequence[dict[str, str]]
    started: float
    """When the command began, in Unix time."""

    def __call__(self) -> None:
        config, hardware = self.config, self.hardware.for_this_rank()
        with hardware.claimed(threads=max(1, resolved(config.threads) // ranks.world_size())):
            if config.steps is None:
                deadline = self.started + 60 * (config.minutes or 0)
                config = config.changed(
                    timed_length(Learner(self.training, config, hardware), deadline)
                )
            learner = Learner(self.training, config, hardware)
            if ranks.is_first():
                self._begin(config)
            scores = loop.train(learner, self.run, lambda step: self._save_model(learner, step))
            if ranks.is_first():
                self._finish(learner, config, scores)

    def _begin(self, config: RunConfig) -> None:
        # `config.yaml` first: it is what marks the folder as a run.
        if not self.run.config.exists():
            write_text(self.run.config, to_yaml(config.tree()))
        if not self.run.inputs.exists():
            write_csv(self.run.splits, self.split_rows)
            write_json(self.run.inputs, self.inputs)
        note(f"Training for {config.steps:,} steps of {config.batch_size} samples.")

    def _save_model(self, learner: Learner, step: int) -> None:
        info = self.training.info.model_copy(update={"steps": step})
        ModelFolder(self.run.model, info).write(
            learner.network.state_dict(), model_card(info, self.training.paper)
        )

    def _finish(self, learner: Learner, config: RunConfig, scores: dict[int, Scores]) -> None:
        data = self.training.data
        cases = [data.val[index].checked.case for index in scores]
        if scores:
            rows = zip(cases, scores.values(), strict=True)
            write_csv(
                self.run.validation,
                [{"case": case.name, "patient": case.patient, **own} for case, own in rows],
            )
        table = []
        for name in loop.mean_scores(scores):
            values = np.array([[own.get(name, math.nan)] for own in scores.values()])
            mean = estimate(values, [case.patient_key for case in cases])
            table.append(
                {
                    "Score": name.replace("/", ": ", 1),
                    "Mean (95% interval)": with_interval(mean),
                    "Cases": str(np.isfinite(values).sum()),
                }
            )
        with torch.no_grad(), learner.hardware.autocast():
            pictures = self.training.pictures(learner.network.eval(), scores)
        facts = {
            "Recipe": config.recipe,
            "Started from": config.init or "random weights",
            "Cases": f"{len(data.train):,} train, {len(data.val):,} validation",
            "Steps": f"{config.steps:,} of {config.batch_size} samples",
            "Weights": f"{sum(weight.numel() for weight in learner.network.parameters()):,}",
            "Hardware": f"{config.devices} × {config.device}, {config.precision}",
        }
        write_run_report(self.run, f"Run {self.run.path.name}", facts, table, pictures)
