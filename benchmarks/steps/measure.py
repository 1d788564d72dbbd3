"""Times medloom's step and the plain one alternately, on the same weights, batch and precision."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch

from medloom.engine.batches import load_steps, updates_of_step
from medloom.engine.hardware import Hardware
from medloom.engine.trainer import Trainer

from steps.counting import PeakMemory, count_flops, peak_flops_per_s, time_function
from steps.made_up import synthetic_training
from steps.plain import PLAIN

Step = Callable[[], Callable[[], float]]
"""Takes a step, and returns a function that reads its loss."""

LOSS_TOLERANCE = {"fp32": 2e-3, "bf16": 5e-2, "fp16": 5e-2}


@dataclass(frozen=True)
class Cost:
    seconds: list[float]
    peak_bytes: int
    """It covers activations and gradients, but not the weights or the optimiser's state."""


@dataclass(frozen=True)
class Comparison:
    recipe: str
    sample: str
    plain: Cost
    medloom: Cost
    fraction_of_peak: float
    """medloom's FLOP/s as a fraction of those of a large matrix product."""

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


def compare(recipe: str, hardware: Hardware, turns: int, folder: Path, **sizes: Any) -> Comparison:
    on_gpu = hardware.device.type != "cpu"
    training = synthetic_training(recipe, on_gpu, folder, sizes)
    with hardware.configured(torch.get_num_threads(), training.config.tf32):
        steps = _steps(recipe, training, hardware)
        # The first step also creates the optimiser's state, and chooses kernels.
        plain_loss, loss = (step()() for step in steps)
        if not abs(loss / plain_loss - 1) < LOSS_TOLERANCE[hardware.precision]:
            raise AssertionError(f"{recipe}: the loss is {loss}, the plain one {plain_loss}")
        peaks = [_peak_bytes(step) for step in steps]
        flops, repeats = count_flops(steps[1]), 3 if on_gpu else 1
        timings, rate = [], peak_flops_per_s(hardware)
        for _ in range(turns):
            timings.append([time_function(step, hardware.device, repeats) for step in steps])
            rate = max(rate, peak_flops_per_s(hardware))  # one slow period must not set the peak
    plain, medloom = map(Cost, map(list, zip(*timings, strict=True)), peaks)
    config = training.config
    sides = config.crop if training.data.dimensions == 3 else [config.images.size] * 2
    sample = f"batch {config.batch_size} at {' × '.join(map(str, sides))}"
    return Comparison(recipe, sample, plain, medloom, flops / median(medloom.seconds) / rate)


def _peak_bytes(step: Step) -> int:
    with PeakMemory() as memory:
        step()
    return memory.peak


def _steps(recipe: str, training: Any, hardware: Hardware) -> tuple[Step, Step]:
    config, last = training.config, training.config.steps - 1
    trainer = Trainer(training, config, hardware)
    for weight in trainer.network.parameters():
        if not weight.any():  # zero weights would hide a bug in their part of the network
            torch.nn.init.normal_(weight, std=0.02)
    batches = next(load_steps(training, config, [last]))
    if hardware.device.type == "cuda":
        batches = [{key: tensor.pin_memory() for key, tensor in batch.items()} for batch in batches]

    def medloom_step() -> Callable[[], float]:
        result = trainer.take_step(batches, last, config.steps)
        return lambda: result.figures()["loss"]

    parameters, losses = PLAIN[recipe](training, trainer.network)
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-9)
    objectives = [
        update.objective for update in updates_of_step(training, config, last, config.steps)
    ]
    augmented = [
        hardware.move(objective.augment(hardware.move(batch, objective.on_host)))
        for objective, batch in zip(objectives, batches, strict=True)
    ]

    def plain_step() -> Callable[[], float]:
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

    return plain_step, medloom_step
