"""What each process of a run does, once the command has checked and prepared everything."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from medloom.core import ranks
from medloom.core.console import note
from medloom.core.settings import Tree, resolved
from medloom.engine import loop
from medloom.engine.hardware import Hardware
from medloom.engine.length import timed_length
from medloom.engine.method import Validation
from medloom.engine.trainer import Trainer
from medloom.io.files import to_yaml, write_json, write_text
from medloom.io.model_folder import ModelFolder
from medloom.io.run_folder import RunFolder
from medloom.io.tables import write_csv
from medloom.methods.base import Training
from medloom.methods.settings import RunConfig
from medloom.report.run_report import write_run_report
from medloom.training.model_card import model_card


@dataclass(frozen=True)
class TrainingJob:
    training: Training[Any, Any]
    config: RunConfig
    """All resolved, but for the length of a new run that has `minutes`."""
    hardware: Hardware
    run: RunFolder
    inputs: Tree
    split_rows: Sequence[dict[str, str]]
    started: float
    """When the command began, in Unix time."""

    def __call__(self) -> None:
        config, hardware = self.config, self.hardware
        threads = max(1, resolved(config.threads) // config.devices)
        with hardware.configured(threads, config.tf32):
            if config.steps is None:
                deadline = self.started + 60 * (config.minutes or 0)
                config = config.changed(
                    timed_length(Trainer(self.training, config, hardware), deadline)
                )
            trainer = Trainer(self.training, config, hardware)
            if ranks.is_first():
                self._begin(config)
            last = loop.train(trainer, self.run, lambda step: self._save_model(trainer, step))
            with torch.no_grad(), hardware.autocast():
                table = self.training.score_table(trainer.network.eval(), last)
                if ranks.is_first():
                    self._finish(trainer, config, last, table)

    def _begin(self, config: RunConfig) -> None:
        # `config.yaml` first: it is what marks the folder as a run.
        if not self.run.config.exists():
            write_text(self.run.config, to_yaml(config.tree()))
        if not self.run.inputs.exists():
            write_csv(self.run.splits, self.split_rows)
            write_json(self.run.inputs, self.inputs)
        note(f"Training for {config.steps:,} steps of {config.batch_size} samples.")

    def _save_model(self, trainer: Trainer, step: int) -> None:
        info = self.training.info.model_copy(update={"steps": step})
        ModelFolder(self.run.model, info).write(
            self.training.model_weights(trainer.network),
            self._card(step),
            self.training.tokenizer_json,
        )

    def _card(self, step: int, scores: Sequence[dict[str, str]] = ()) -> str:
        data, config = self.training.data, self.config
        facts = {
            "training cases": len(data.train),
            "training patients": len({own.checked.case.patient_key for own in data.train}),
            "validation cases": len(data.val),
            "data fingerprint": self.inputs["data"],
            "batch size": config.batch_size,
            "seed": config.seed,
        }
        info = self.training.info.model_copy(update={"steps": step})
        return model_card(info, facts, scores)

    def _finish(
        self, trainer: Trainer, config: RunConfig, last: Validation, table: list[dict[str, str]]
    ) -> None:
        data, scores = self.training.data, last.by_case
        cases = [data.val[index].checked.case for index in scores]
        if any(scores.values()):
            rows = zip(cases, scores.values(), strict=True)
            write_csv(
                self.run.validation,
                [{"case": case.name, "patient": case.patient, **own} for case, own in rows],
                rounded=False,
            )
        weights = trainer.network.named_parameters()
        kept = self.training.model_weights(trainer.network)
        init = self.training.init
        facts = {
            "Recipe": config.recipe,
            "Started from": config.init or (str(init.path) if init else "random weights"),
            "Cases": f"{len(data.train):,} train, {len(data.val):,} validation",
            "Steps": f"{config.steps:,} of {config.batch_size} samples",
            "Parameters": f"{sum(weight.numel() for key, weight in weights if key in kept):,}",
            "Hardware": f"{ranks.world_size()} × {config.device}, {config.precision}",
        }
        write_text(self.run.model / "README.md", self._card(config.steps or 0, table))
        sections = self.training.sections(trainer.network, last)
        write_run_report(self.run, f"Run {self.run.path.name}", facts, table, sections)
