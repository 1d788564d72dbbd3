"""Runs medloom's command line in a job, and observes its training steps from the inside."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves

from gpu_check.jobs import Context, Job
from gpu_check.results import require
from medloom import cli
from medloom.engine.trainer import Trainer

from steps.counting import Utilisation
from support.phantoms import flags


@dataclass
class Observation:
    status: int = 0
    seconds: float = 0
    """The time of the command, without Python's start."""
    peak_gb: float | None = None
    """The peak of the GPU's tensors since the last step began, or since the command began."""
    step_peak_gb: float | None = None
    """Their peak in the last step. The first also holds the workspaces that cuDNN tries out."""
    first_step: int | None = None
    device: str | None = None
    precision: str | None = None
    workers: int = 0
    first_state: tuple[float, float] | None = None
    """The norms of the weights and of the optimiser's state, before the first step."""
    last_state: tuple[float, float] | None = None
    step_s: float | None = None
    busy: float | None = None


@dataclass(frozen=True)
class Probe:
    last_step: int | None = None
    """The last step that this process should take, counted from 1."""
    stops: bool = False
    """Whether SIGTERM comes at the end of that step."""
    profiled_steps: int = 0
    """The number of steps, up to that one, over which the utilisation is measured."""


class Command(Job):
    def __init__(
        self, context: Context, name: str, words: Sequence[object], probe: Probe | None = None
    ) -> None:
        super().__init__(context, name, partial(observe, [*map(str, words)], probe or Probe()))

    def wait(self, status: int = 0) -> Observation:
        seen: Observation = self.result()
        require(seen.status == status, f"{self.name} exited with {seen.status}: {self.last_line()}")
        return seen


def train_words(
    recipe: str, data: Sequence[Path], run: Path, settings: Mapping[str, Any]
) -> list[object]:
    return ["train", recipe, *(f"--data={path}" for path in data), "--out", run, *flags(settings)]


def fixed_length(steps: int) -> dict[str, int]:
    """Validates and saves only at the end, so that neither falls into a measurement."""
    return dict.fromkeys(("steps", "validate_every", "save_every"), steps)


def observe(words: list[str], probe: Probe) -> Observation:
    seen, take_step, utilisation = Observation(), Trainer.take_step, Utilisation()

    def observed_step(trainer: Trainer, *arguments: Any, **options: Any) -> Any:
        device = trainer.hardware.device
        if seen.first_step is None:
            seen.first_state = _state_norms(trainer)
            seen.device = next(trainer.network.parameters()).device.type
            seen.precision = trainer.hardware.precision
            seen.workers = len(multiprocessing.active_children())
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        result = take_step(trainer, *arguments, **options)
        seen.first_step = seen.first_step or result.number
        if result.number == probe.last_step:
            if probe.profiled_steps:
                seconds, seen.busy = utilisation.stop()
                seen.step_s = seconds / probe.profiled_steps
            seen.step_peak_gb, seen.last_state = _peak_gb(device), _state_norms(trainer)
            if probe.stops:  # a scheduler signals the data loader workers too
                os.killpg(os.getpid(), signal.SIGTERM)
        elif result.number + probe.profiled_steps == probe.last_step:
            utilisation.start(device)
        return result

    print("medloom", *words)
    started = time.perf_counter()
    with patch.object(Trainer, "take_step", observed_step), patch.object(sys, "argv", ["", *words]):
        try:
            cli.main()
        except SystemExit as error:
            seen.status = int(error.code or 0)
    seen.seconds = time.perf_counter() - started
    if torch.cuda.is_initialized():
        seen.peak_gb = max(_peak_gb(torch.device(n)) for n in range(torch.cuda.device_count()))
    return seen


def _peak_gb(device: torch.device) -> float | None:
    return torch.cuda.max_memory_allocated(device) / 1e9 if device.type == "cuda" else None


def _state_norms(trainer: Trainer) -> tuple[float, float]:
    def norm(values: Iterable[Any]) -> float:
        tensors = (value.detach() for value in values if torch.is_tensor(value))
        return sum(tensor.abs().sum(dtype=torch.float64).item() for tensor in tensors)

    moments = tree_leaves(trainer.optimizer.state_dict()["state"])
    return norm(trainer.network.parameters()), norm(moments)
