"""A run's plan: the settings that follow from the machine, and the summary that `train` prints."""

from dataclasses import dataclass
from typing import Any

import torch

from medloom.core.console import warn
from medloom.core.errors import UserError
from medloom.core.ranks import Layout, layouts_for
from medloom.core.resources import cores_per_process
from medloom.core.results import Result
from medloom.core.settings import Tree
from medloom.data.preprocessing.registry import preprocessor_of
from medloom.engine.hardware import Hardware
from medloom.methods.base import Training
from medloom.methods.settings import RunConfig

MAX_WORKERS = 8


@dataclass(frozen=True)
class Plan(Result):
    """The result of `train --dry-run`."""

    settings: Tree
    """What the run's `config.yaml` would hold. With `--minutes`, the steps are yet to be timed."""
    parameters: int
    memory_gb: float | None
    """The peak of a step's tensors on one device, or None if the method does not allow tracing."""
    summary: dict[str, str]

    def as_dict(self) -> Tree:
        return {key: getattr(self, key) for key in ("settings", "parameters", "memory_gb")}

    def __str__(self) -> str:
        recipe, device, precision = map(self.settings.get, ("recipe", "device", "precision"))
        steps, minutes = self.settings["steps"], self.settings["minutes"]
        lines = self.summary | {
            "length": f"{steps:,} steps" if steps else f"{minutes:g} minute" + "s" * (minutes != 1),
            "batch size": str(self.settings["batch_size"]),
            "parameters": f"{self.parameters:,}",
            "memory": f"{self.memory_gb:.2f} GB of tensors" if self.memory_gb else "unknown",
        }
        card = f" with {gb:g} GB" if (gb := self.settings["device_memory_gb"]) else ""
        title = f"A plan for {recipe} on {device}{card}, in {precision}"
        return f"{title}\n{indented(lines)}\nThis was a dry run, so nothing was trained."


def indented(lines: dict[str, str]) -> str:
    return "\n".join(f"  {name}: {text}" for name, text in lines.items())


def fit_to_machine(config: RunConfig, hardware: Hardware) -> RunConfig:
    cores = cores_per_process(config.devices)
    threads = min(cores, torch.get_num_threads()) * config.devices
    workers = min(MAX_WORKERS, cores)
    auto = {"threads": threads, "workers": workers if hardware.device.type == "cuda" else 0}
    return config.changed(
        {"device": str(hardware.device), "precision": hardware.precision}
        | {key: value for key, value in auto.items() if getattr(config, key) == "auto"}
    )


def summary_of(training: Training[Any, Any]) -> dict[str, str]:
    data = training.data
    if not data.train:
        return training.describe()
    return (
        {"cases": f"{len(data.train):,} train, {len(data.val):,} val"}
        | training.task.target.summary(data, training.info)
        | preprocessor_of(training.info).summary()
        | training.describe()
    )


def layouts_with_samples(config: RunConfig, layouts: list[Layout]) -> list[Layout]:
    sizes = {key: size.total // size.accumulation_steps for key, size in config.batches().items()}
    key, requested = min(sizes, key=sizes.__getitem__), layouts[0].world_size
    # A launcher's processes cannot be reduced, so an `auto` batch size grows for them.
    if sizes[key] >= requested or (layouts[0].address and config.tree()["batch_size"] == "auto"):
        return layouts
    problem = (
        f"there are samples for only {sizes[key]} of {requested} devices at a time. "
        f"Raise {key} to use them all."
    )
    if layouts[0].address:  # the number of a launcher's processes cannot be reduced
        raise UserError(problem)
    warn(problem)
    return layouts_for(sizes[key], nodes=1)
