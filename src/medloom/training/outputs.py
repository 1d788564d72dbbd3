"""Writes a run's model with each checkpoint, and its scores and documents at the end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from medloom.core.console import note
from medloom.engine.method import Validation
from medloom.engine.trainer import Trainer
from medloom.io.files import make_folder, write_json
from medloom.io.model_folder import ModelFolder
from medloom.io.run_folder import RunFolder
from medloom.io.tables import write_csv
from medloom.methods.base import Training
from medloom.training.documents import Table, trained_model_card, write_run_report
from medloom.training.leaks import RunRecords


@dataclass(frozen=True)
class RunOutputs:
    run: RunFolder
    training: Training[Any, Any]
    trainer: Trainer
    checksum: str
    """The checksum of the training data."""
    warnings: Sequence[str]
    """The warnings about the validation scores, which are collected while the run goes on."""

    def save_model(self, step: int, scores: Table = (), scored: int = 0) -> None:
        training = self.training
        info = training.info.model_copy(update={"steps": step})
        card = trained_model_card(training, info, self.checksum, scores, scored, self.warnings)
        weights = training.model_weights(self.trainer.network)
        ModelFolder(self.run.model, info).write(weights, card, training.tokenizer_json)
        if self.trainer.settings.keeps_snapshot(step):
            make_folder(folder := self.run.snapshot(step))
            ModelFolder(folder, info).write(weights, card, training.tokenizer_json)

    def finish(self, last: Validation, records: RunRecords | None) -> None:
        """Every process calls it. Only the first has `records`, and writes."""
        run, training, trainer = self.run, self.training, self.trainer
        with torch.no_grad(), trainer.hardware.autocast():
            table = training.score_table(trainer.network.eval(), last)
            typical = training.describe_data(trainer.network)
            if not records:
                return
            training.info = training.info.model_copy(update=typical)
            scored = [training.data.val[index].checked for index in last.by_case]
            if any(last.by_case.values()):
                rows = [
                    {"case": entry.case.name, "patient": entry.case.patient, **row}
                    for entry, row in zip(scored, last.by_case.values(), strict=True)
                ]
                write_csv(run.validation, rows, rounded=False)
            if self.warnings:
                write_json(run.warnings, {"warnings": self.warnings})
            if last.fitted:
                update = {**last.fitted, "fitting_record": records.record_fitting(scored, run)}
                training.info = training.info.model_copy(update=update)
            if rule := training.task.describe_postprocessing(training.info):
                note(f"Postprocessing: {rule}.")
            self.save_model(trainer.settings.steps or 0, table, len(scored))
            write_run_report(run, training, trainer, last, table, self.warnings)
