"""Takes a step of each published recipe, as a user starts it, on a simulated CUDA device.

Nothing is computed. It counts the bytes of the tensors and the operations, for one rank alone and
for one of two ranks with the same samples.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import Mock, patch

import torch

from medloom.core import ranks
from medloom.core.settings import unflatten
from medloom.engine import workers
from medloom.engine.batches import load_steps
from medloom.engine.hardware import Hardware
from medloom.engine.trainer import Trainer
from medloom.training.memory import fit_to_memory

TESTS = Path(__file__).parents[1] / "tests"
sys.path += [str(TESTS), str(TESTS / "parity")]

from gpu_check.recipes import STEPS, synthetic_data  # noqa: E402

from steps.made_up import base_model  # noqa: E402
from support.runs import training_of  # noqa: E402
from support.simulated_gpu import TOOLS, simulated_gpu  # noqa: E402

CARD_GB = dict.fromkeys(STEPS, 24) | {"sat-pro": 40}
WORKERS = 8


@contextmanager
def as_first_of(world_size: int) -> Iterator[list[bool]]:
    """The other ranks do not exist, so a collective only notes whether it is on the device."""
    on_device: list[bool] = []

    def collective(*arguments: Any, **_: object) -> Mock:
        on_device.append(getattr(arguments[-1], "is_cuda", False))
        return Mock()

    collectives = dict.fromkeys(("all_reduce", "all_gather"), collective)
    with (
        ranks.using_layout(ranks.Layout(world_size=world_size), None),
        patch.multiple(torch.distributed, all_gather_object=Mock(), **collectives),
    ):
        yield on_device


def step_cost(training: Any, batches: list, world_size: int, tools: Path) -> tuple[float, int]:
    """Returns the peak GB and the operations of a step that is not the first."""
    config = training.config
    with as_first_of(world_size) as collectives, simulated_gpu(tools=tools, values=False) as gpu:
        trainer = Trainer(training, config, Hardware(torch.device("cuda", 0), "bf16"))
        for _ in range(2):
            gpu.reset()
            collectives.clear()
            trainer.take_step(batches, config.steps - 1, config.steps)
    return gpu.peak / 1e9, gpu.ops.total() + sum(collectives)


def row(recipe: str, folder: Path, tools: Path) -> str:
    settings = {"steps": 10**6, "device_memory_gb": CARD_GB[recipe], "precision": "bf16"}
    data = synthetic_data(recipe, folder, full_size=True)
    with simulated_gpu(CARD_GB[recipe], tools):
        training = training_of(recipe, data, settings | base_model(recipe, folder))
    chosen = fit_to_memory(training, 1, CARD_GB[recipe], ())
    config = training.config = training.config.changed(unflatten(chosen))
    batches = next(load_steps(training, config, [config.steps - 1]))
    step_gb = sum(tensor.nbytes for batch in batches for tensor in batch.values()) / 1e9
    count, ahead = workers.affordable_workers(WORKERS, lambda: batches)
    (peak_gb, alone), (_, one_of_two) = (step_cost(training, batches, n, tools) for n in (1, 2))
    cells = [
        CARD_GB[recipe],
        config.batch_size,
        ", ".join(f"`{key}={str(value).lower()}`" for key, value in chosen.items()),
        f"{peak_gb:.1f}",
        f"{(count * ahead + workers.STEPS_IN_USE) * step_gb:.1f}",
        f"{alone:,}",
        f"{one_of_two / alone:.2f}",
    ]
    return f"| `{recipe}` | {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=[*STEPS])
    parser.add_argument("--simulator", type=Path, default=TOOLS, help="the folder of simcuda.py")
    options = parser.parse_args()
    print("| Recipe | Card | Batch | Chosen | Peak GB | Loader GB | Operations | With two ranks |")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"MEDLOOM_CACHE": scratch, "HF_HUB_OFFLINE": "1"}
        for name in options.recipes:
            print(row(name, Path(scratch), options.simulator), flush=True)
