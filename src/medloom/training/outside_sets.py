"""Reads and checks the external data sets that a run scores while it trains."""

from typing import Any

import torch

from medloom.core.console import labelling_score_warnings, note
from medloom.core.errors import UserError, counted
from medloom.data.checks import CheckedCase
from medloom.data.settings import DataSettings
from medloom.methods.base import Training
from medloom.tasks.base import PredictionTask
from medloom.tasks.selection import SplitData


def read_outside_sets(training: Training[Any, Any]) -> dict[str, list[CheckedCase]]:
    """Takes each set's `test` split, else its `val`, else all of it, as `evaluate` does."""
    if not (paths := training.config.outside_sets):
        return {}
    if not issubclass(training.task, PredictionTask):
        raise UserError(
            f"{training.config.recipe} trains {training.task.model_kind}, which outside_sets "
            "cannot score. Use --keep-every, and give the snapshots to `medloom compare`."
        )
    with torch.random.fork_rng([]):
        network, sets = training.first_network()[0].eval(), {}
    for name, path in paths.items():
        data = SplitData.of(
            DataSettings(sources=(path,)), None, training.task.target, training.info
        )
        sets[name] = data.check(data.split)
        note(f"  outside set {name}: {counted(len(sets[name]), 'case')}")
        with labelling_score_warnings(f"in {name}"):
            training.outside_task(network, sets[name])  # which refuses what it cannot score
    return sets
