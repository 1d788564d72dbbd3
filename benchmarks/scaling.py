"""Counts each published recipe's communication per step, and estimates its multi-GPU scaling.

The step runs on PyTorch's `meta` device, at the size that one GPU holds, as one of two processes.
"""

import os
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock, patch

import torch

from medloom.core import ranks
from medloom.core.ranks import Layout
from medloom.engine.batches import load_steps
from medloom.engine.hardware import Hardware
from medloom.engine.trainer import Trainer

TESTS = Path(__file__).parents[1] / "tests"
sys.path += [str(TESTS), str(TESTS / "parity")]

from steps.counting import count_flops  # noqa: E402
from steps.made_up import SIZES, synthetic_training  # noqa: E402

FLOPS_PER_S = 100e12
LINKS = {8: (150e9, 20e-6), 64: (20e9, 100e-6)}
"""Maps a number of GPUs to an all-reduce's bandwidth and latency. These are assumed values."""


@torch.library.register_fake("aten::batch_norm_update_stats")
def _statistics(x: torch.Tensor, *_: object) -> tuple[torch.Tensor, torch.Tensor]:
    return x.new_empty(x.shape[1]), x.new_empty(x.shape[1])


def row(recipe: str, folder: Path) -> str:
    training = synthetic_training(recipe, True, folder, {})
    config, last = training.config, training.config.steps - 1
    batches, message_bytes = next(load_steps(training, config, [last])), []

    def count_message(values: torch.Tensor, **_: object) -> Mock:
        message_bytes.append(values.nbytes)
        return Mock()

    with (
        ranks.using_layout(Layout(world_size=2), None),
        patch("torch.distributed.all_reduce", count_message),
        patch("torch.distributed.all_gather_object", lambda *_: message_bytes.append(0)),
        patch("medloom.engine.trainer.step_if"),
        patch("torch.autocast", lambda *_, **__: nullcontext()),
    ):
        trainer = Trainer(training, config, Hardware(torch.device("meta"), "fp32"))
        flops = count_flops(lambda: trainer.take_step(batches, last, config.steps))
    step_s, cells = flops / FLOPS_PER_S, []
    for gpus, (bytes_per_s, latency_s) in LINKS.items():
        communication_s = (
            2 * (gpus - 1) / gpus * sum(message_bytes) / bytes_per_s
            + len(message_bytes) * latency_s
        )
        cells.append(f"{gpus * step_s / (step_s + communication_s):.1f}")
    measured = [
        config.batch_size,
        f"{flops / 1e12:.2f}",
        f"{sum(message_bytes) / 1e6:.1f}",
        len(message_bytes),
    ]
    return f"| `{recipe}` | {' | '.join(map(str, measured + cells))} |"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"MEDLOOM_CACHE": scratch, "HF_HUB_OFFLINE": "1"}
        for name in sys.argv[1:] or SIZES:
            print(row(name, Path(scratch)), flush=True)
