"""Times medloom's step and the plain one alternately, on the same weights, batch and precision."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

from medloom.engine.batches import load_steps, updates_of_step
from medloom.engine.hardware import Hardware
from medloom.engine.method import ContrastiveObjective
from medloom.engine.trainer import Trainer

from steps.counting import PeakMemory, Utilisation, count_flops, peak_flops_per_s, time_function
from steps.made_up import synthetic_training
from steps.plain import PLAIN

Step = Callable[[], Callable[[], float]]
"""Takes a step, and returns a function that reads its loss."""

LEARNING_RATE = 1e-9
LOSS_TOLERANCE = {"fp32": 2e-3, "bf16": 5e-2, "fp16": 5e-2}


@dataclass(frozen=True)
class Cost:
    seconds: list[float]
    peak_bytes: int | None
    """What a step allocates, without the weights or the optimiser's state."""
    busy: float | None
    """The fraction of a step in which the device works."""
    first_step_s: float


@dataclass(frozen=True)
class Comparison:
    recipe: str
    sample: str
    plain: Cost
    medloom: Cost
    fraction_of_peak: float
    """medloom's FLOP/s as a fraction of those of a large matrix product."""
    compiled: Sequence[Cost] = ()
    """The plain version and medloom under `torch.compile`, if that was measured."""

    @property
    def speedups(self) -> list[float]:
        return [a / b for a, b in zip(self.plain.seconds, self.medloom.seconds, strict=True)]

    def row(self) -> dict[str, str]:
        costs = {"Plain": self.plain, "medloom": self.medloom}
        speedups = self.speedups
        return {
            "Recipe": f"`{self.recipe}`",
            "Batch": self.sample,
            **{
                name: f"{median(cost.seconds):.3g} s, {cost.peak_bytes / 1e9:.2f} GB"
                for name, cost in costs.items()
            },
            "Speed": f"{median(speedups):.2f} ({min(speedups):.2f} to {max(speedups):.2f})",
            "Of peak FLOP/s": f"{self.fraction_of_peak:.0%}",
        }


def compare(
    recipe: str,
    hardware: Hardware,
    turns: int,
    folder: Path,
    backend: str | None = None,
    **sizes: Any,
) -> Comparison:
    """With a `backend` of `torch.compile`, it also measures both versions compiled."""
    device, on_gpu = hardware.device, hardware.device.type != "cpu"
    training = synthetic_training(recipe, on_gpu, folder, sizes)
    with hardware.configured(torch.get_num_threads(), training.config.tf32):
        steps = _steps(recipe, training, hardware, backend)
        # The first step also creates the optimiser's state, chooses kernels and compiles.
        first_step_s, losses = zip(*map(_time_and_loss, steps), strict=True)
        if not all(abs(x / losses[0] - 1) < LOSS_TOLERANCE[hardware.precision] for x in losses):
            raise AssertionError(f"{recipe}: the losses differ: {losses}, the plain one first")
        peaks = [_peak_bytes(step, device, is_compiled=n > 1) for n, step in enumerate(steps)]
        repeats, timings, rate = 3 if on_gpu else 1, [], peak_flops_per_s(hardware)
        for _ in range(turns):
            timings.append([time_function(step, device, repeats) for step in steps])
            rate = max(rate, peak_flops_per_s(hardware))  # one slow period must not set the peak
        # These come last, because the profiler may leave later launches slower.
        busy = [_busy_fraction(step, device, repeats) for step in steps]
        flops = count_flops(steps[1])
    seconds = map(list, zip(*timings, strict=True))
    plain, medloom, *compiled = map(Cost, seconds, peaks, busy, first_step_s)
    config = training.config
    sides = config.crop if training.data.dimensions == 3 else [config.images.size] * 2
    sample = f"batch {config.batch_size} at {' × '.join(map(str, sides))}"
    fraction_of_peak = flops / median(medloom.seconds) / rate
    return Comparison(recipe, sample, plain, medloom, fraction_of_peak, compiled)


def _time_and_loss(step: Step) -> tuple[float, float]:
    started = time.perf_counter()
    loss = step()()
    return time.perf_counter() - started, loss


def _peak_bytes(step: Step, device: torch.device, is_compiled: bool) -> int | None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    if is_compiled:  # following its operators would make it run eagerly
        return None
    with PeakMemory() as memory:
        step()
    return memory.peak


def _busy_fraction(step: Step, device: torch.device, repeats: int) -> float | None:
    (utilisation := Utilisation()).start(device)
    for _ in range(repeats):
        step()
    return utilisation.stop()[1]


def _steps(recipe: str, training: Any, hardware: Hardware, backend: str | None) -> list[Step]:
    """Returns the plain step and medloom's, and with a `backend` both again, compiled."""
    # The weights hardly change, so that every version must compute the same loss.
    config = training.config.changed({"optimizer": {"lr": LEARNING_RATE}})
    last = config.steps - 1
    trainer = Trainer(training, config, hardware)
    for weight in trainer.network.parameters():
        if not weight.any():  # zero weights would hide a bug in their part of the network
            torch.nn.init.normal_(weight, std=0.02)
    batches = next(load_steps(training, config, [last]))
    if hardware.device.type == "cuda":
        batches = [{key: tensor.pin_memory() for key, tensor in batch.items()} for batch in batches]

    def medloom_step() -> Callable[[], float]:
        result = trainer.take_step(batches, last, config.steps)
        return lambda: result.metrics()["loss"]

    parameters, losses = PLAIN[recipe](training, trainer.network)
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LEARNING_RATE)
    objectives = [
        update.objective for update in updates_of_step(training, config, last, config.steps)
    ]
    augmented = [
        hardware.move(objective.augment(hardware.move(batch, objective.on_host)))
        for objective, batch in zip(objectives, batches, strict=True)
    ]

    def plain_step(losses: Sequence[Callable[..., torch.Tensor]]) -> Callable[[], float]:
        total = torch.zeros((), device=hardware.device)
        for loss_of, batch in zip(losses, augmented, strict=True):
            optimizer.zero_grad()
            with hardware.autocast():
                loss = loss_of(batch)
            loss.backward()
            if config.optimizer.clip:
                torch.nn.utils.clip_grad_norm_(trained, config.optimizer.clip)
            optimizer.step()
            total += loss.detach()
        return total.item

    steps = [partial(plain_step, losses), medloom_step]
    if backend is None:
        return steps
    compiled = [torch.compile(loss_of, backend=backend) for loss_of in losses]
    return [*steps, partial(plain_step, compiled), _compiled(medloom_step, objectives, backend)]


def _compiled(step: Step, objectives: Sequence[Any], backend: str) -> Step:
    """Compiles the network and the loss. A method may make new objectives for every step."""
    names = {
        type(objective): "embed" if isinstance(objective, ContrastiveObjective) else "losses"
        for objective in objectives
    }
    patches = [
        patch.object(kind, name, torch.compile(getattr(kind, name), backend=backend))
        for kind, name in names.items()
    ]

    def compiled_step() -> Callable[[], float]:
        with ExitStack() as stack:
            for replacement in patches:
                stack.enter_context(replacement)
            return step()

    return compiled_step
