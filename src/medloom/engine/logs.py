"""A step that the device may still be working on. Only reading it waits for the device."""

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
from medloom.io.run_folder import RunFolder


@dataclass(frozen=True)
class TakenUpdate:
    update: Update
    terms: dict[str, Tensor]
    grad_norm: Tensor
    is_finite: Tensor
    """Whether the loss and its gradient were finite."""
    watched: Batch


@dataclass(frozen=True)
class TakenStep:
    number: int
    """From 1."""
    unix_time: float
    rates: Scores
    updates: list[TakenUpdate]

    def skipped(self) -> list[Update]:
        return [own.update for own in self.updates if not own.is_finite]

    def figures(self) -> Scores:
        """Of the global batch. A method may keep count of them, so ask once."""
        terms = {name: term for own in self.updates for name, term in own.terms.items()}
        largest_norm = torch.stack([own.grad_norm for own in self.updates]).max()
        *values, grad_norm = torch.stack([*terms.values(), largest_norm]).tolist()
        figures = {"loss": sum(values), **self.rates, "grad_norm": grad_norm}
        if len(terms) > 1:
            figures |= {f"loss/{name}": value for name, value in zip(terms, values, strict=True)}
        for own in self.updates:
            figures |= own.update.objective.figures({k: v.cpu() for k, v in own.watched.items()})
        return figures


class Logs:
    def __init__(self, run: RunFolder, steps_done: int) -> None:
        """Drops the steps after `steps_done`: they are about to be taken again."""
        self._lines = run.metrics.open("a+b")
        self._lines.seek(0)
        self._lines.truncate(sum(map(len, islice(self._lines, steps_done))))
        # Not `SummaryWriter`, whose own thread would meet a full disk out of the run's sight.
        run.tensorboard.mkdir(exist_ok=True)
        events = run.tensorboard / f"events.out.tfevents.{time.time():.6f}"
        self._board = RecordWriter(events.open("wb"))
        self._add_event(file_version="brain.Event:2")
        self._add_event(step=steps_done + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, unix_time: float, figures: Scores) -> None:
        finite = {name: value for name, value in figures.items() if math.isfinite(value)}
        self._lines.write(json.dumps({"step": step, "time": unix_time, **finite}).encode() + b"\n")
        self._lines.flush()
        values = [Summary.Value(tag=name, simple_value=value) for name, value in finite.items()]
        self._add_event(step=step, summary=Summary(value=values))

    def _add_event(self, **content: object) -> None:
        self._board.write(Event(wall_time=time.time(), **content).SerializeToString())
        self._board.flush()

    def sync(self) -> None:
        """A checkpoint must never be ahead of the logs on the disk."""
        os.fsync(self._lines.fileno())

    def close(self) -> None:
        self._lines.close()
        self._board.close()
