"""medloom's step and the plain one by turns, on the same weights and batch, in one precision."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch

from medloom.engine.batches import load_steps, updates_of_step
from medloom.engine.hardware import Hardware
from medloom.engine.trainer import Trainer

from steps.counting import PeakMemory, flops_of, product_rate, seconds_of
from steps.made_up import made_up_training
from steps.plain import PLAIN

Step = Callable[[], Callable[[], float]]
"""Takes a step, and returns a way to read its loss."""

LOSS_TOLERANCE = {"fp32": 2e-3, "bf16": 5e-2, "fp16": 5e-2}


@dataclass(frozen=True)
class Cost:
    seconds: list[float]
    peak_bytes: int
    """Activations and gradients, without the weights and the optimiser's state."""


@dataclass(frozen=True)
class Comparison:
    recipe: str
    sample: str
    plain: Cost
    own: Cost
    share_of_peak: float
    """medloom's FLOP/s, over those of a large matrix product."""

    @property
    def speeds(self) -> list[float]:
        return [a / b for a, b in zip(self.plain.seconds, self.own.seconds, strict=True)]

    def row(self) -> dict[str, str]:
        costs = {"Plain": self.plain, "medloom": self.own}
        speeds = self.speeds
        return {
            "Recipe": f"`{self.recipe}`",
            "Batch": self.sample,
            **{
                name: f"{median(own.seconds):.3g} s, {own.peak_bytes / 1e9:.2f} GB"
                for name, own in costs.items()
            },
            "Speed": f"{median(speeds):.2f} ({min(speeds):.2f} to {max(speeds):.2f})",
            "Of peak FLOP/s": f"{self.share_of_peak:.0%}",
        }


def compare(recipe: str, hardware: Hardware, turns: int, folder: Path, **sizes: Any) -> Comparison:
    on_gpu = hardware.device.type != "cpu"
    training = made_up_training(recipe, on_gpu, folder, sizes)
    with hardware.configured(torch.get_num_threads(), training.config.tf32):
        steps = _steps(recipe, training, hardware)
        # The first step also makes the optimiser's state, and chooses kernels.
        plain_loss, own_loss = (step()() for step in steps)
        if not abs(own_loss / plain_loss - 1) < LOSS_TOLERANCE[hardware.precision]:
            raise AssertionError(f"{recipe}: the loss is {own_loss}, the plain one {plain_loss}")
        peaks = [_peak_bytes(step) for step in steps]
        flops, repeats = flops_of(steps[1]), 3 if on_gpu else 1
        timed, rate = [], product_rate(hardware)
        for _ in range(turns):
            timed.append([seconds_of(own, hardware.device, repeats) for own in steps])
            rate = max(rate, product_rate(hardware))  # one slow spell must not set the peak
    plain, own = map(Cost, map(list, zip(*timed, strict=True)), peaks)
    config = training.config
    sides = config.crop if training.data.dimensions == 3 else [config.images.size] * 2
    sample = f"{config.batch_size} of {' × '.join(map(str, sides))}"
    return Comparison(recipe, sample, plain, own, flops / median(own.seconds) / rate)


def _peak_bytes(step: Step) -> int:
    with PeakMemory() as memory:
        step()
    return memory.peak


def _steps(recipe: str, training: Any, hardware: Hardware) -> tuple[Step, Step]:
    config, last = training.config, training.config.steps - 1
    trainer = Trainer(training, config, hardware)
    for weight in trainer.network.parameters():
        if not weight.any():  # a loss that ignores a part would not show a fault in it
            torch.nn.init.normal_(weight, std=0.02)
    batches = next(load_steps(training, config, [last]))
    if hardware.device.type == "cuda":
        batches = [{key: own.pin_memory() for key, own in batch.items()} for batch in batches]

    def own_step() -> Callable[[], float]:
        taken = trainer.take_step(batches, last, config.steps)
        return lambda: taken.figures()["loss"]

    weights, losses = PLAIN[recipe](training, trainer.network)
    trained = [own for own in weights if own.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-9)
    objectives = [own.objective for own in updates_of_step(training, config, last, config.steps)]
    ready = [
        hardware.move(own.augment(hardware.move(batch, own.on_host)))
        for own, batch in zip(objectives, batches, strict=True)
    ]

    def plain_step() -> Callable[[], float]:
        total = torch.zeros((), device=hardware.device)
        for loss_of, batch in zip(losses, ready, strict=True):
            optimizer.zero_grad()
            with hardware.autocast():
                loss = loss_of(batch)
            loss.backward()
            if config.optimizer.clip:
                torch.nn.utils.clip_grad_norm_(trained, config.optimizer.clip)
            optimizer.step()
            total += loss.detach()
        return total.item

    return plain_step, own_step
