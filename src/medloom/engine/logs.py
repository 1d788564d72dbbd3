"""The results of training steps, and the JSON Lines and TensorBoard logs that record them."""

import json
import math
import os
import time
from dataclasses import dataclass
from itertools import islice

import torch
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor

from medloom.engine.method import Batch, Scores, Update
from medloom.engine.settings import TrainSettings
from medloom.engine.trackers import Tracking
from medloom.io.run_folder import RunFolder


@dataclass(frozen=True)
class UpdateResult:
    update: Update
    terms: dict[str, Tensor]
    grad_norm: Tensor
    is_finite: Tensor
    """Whether the loss and its gradient were finite."""
    monitored: Batch


@dataclass(frozen=True)
class StepResult:
    """A step that may still be running on the device. Only reading its values synchronises."""

    number: int
    """The step number, counted from 1."""
    unix_time: float
    hyperparameters: Scores
    updates: list[UpdateResult]

    def skipped(self) -> list[Update]:
        return [result.update for result in self.updates if not result.is_finite]

    def metrics(self) -> Scores:
        """Returns the global batch's metrics. Call it once: a method may keep running totals."""
        terms = {name: term for result in self.updates for name, term in result.terms.items()}
        largest_norm = torch.stack([result.grad_norm for result in self.updates]).max()
        *values, grad_norm = torch.stack([*terms.values(), largest_norm]).tolist()
        metrics = {"loss": sum(values), **self.hyperparameters, "grad_norm": grad_norm}
        if len(terms) > 1:
            metrics |= {f"loss/{name}": value for name, value in zip(terms, values, strict=True)}
        for result in self.updates:
            monitored = {name: value.cpu() for name, value in result.monitored.items()}
            metrics |= result.update.objective.figures(monitored)
        return metrics


class Logs:
    def __init__(self, run: RunFolder, steps_done: int, settings: TrainSettings) -> None:
        """Drops the entries after `steps_done`, because those steps are about to be repeated."""
        self._tracking = Tracking(run, settings)
        self._lines = run.metrics.open("a+b")
        self._lines.seek(0)
        self._lines.truncate(sum(map(len, islice(self._lines, steps_done))))
        # `SummaryWriter` writes in a background thread, where a full disk would go unnoticed.
        run.tensorboard.mkdir(exist_ok=True)
        events = run.tensorboard / f"events.out.tfevents.{time.time():.6f}"
        self._board = RecordWriter(events.open("wb"))
        self._add_event(file_version="brain.Event:2")
        self._add_event(step=steps_done + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, unix_time: float, metrics: Scores) -> None:
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        self._lines.write(json.dumps({"step": step, "time": unix_time, **finite}).encode() + b"\n")
        self._lines.flush()
        values = [Summary.Value(tag=name, simple_value=value) for name, value in finite.items()]
        self._add_event(step=step, summary=Summary(value=values))
        self._tracking.log(step, finite)

    def _add_event(self, **content: object) -> None:
        self._board.write(Event(wall_time=time.time(), **content).SerializeToString())
        self._board.flush()

    def sync(self) -> None:
        """Flushes the log to disk, so that a checkpoint is never ahead of it."""
        os.fsync(self._lines.fileno())

    def close(self) -> None:
        self._lines.close()
        self._board.close()
        self._tracking.close()
