"""Sets the plan of `segment` beside nnU-Net's, and checks its memory on a simulated GPU.

It needs no scans and no GPU. nnU-Net's planner runs in `.venv-peers`.
"""

import argparse
import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from against_peers import peers_python

from medloom.core.results import format_size
from medloom.data.augmentation import patches
from medloom.engine.batches import collate_samples
from medloom.engine.exchange import GradientExchange
from medloom.engine.gradients import backward
from medloom.engine.hardware import Hardware
from medloom.engine.optimizers import build_optimizer
from medloom.methods.planning.planner import Fingerprint, plan_training
from medloom.methods.planning.resources import Resources
from medloom.methods.segment.augmentation import FULL_STRENGTH, USUAL_AND_WIDEST
from medloom.methods.segment.method import SegmentTraining
from medloom.methods.segment.network import segmenter_memory_gb
from medloom.methods.segment.supervision import BatchDice
from medloom.networks.encoders.residual_unet import ResidualUNetEncoder
from medloom.networks.heads import EncoderDecoder
from medloom.training.request import Request


class Task(NamedTuple):
    scans: Fingerprint
    channels: int
    classes: int


TASKS = {
    "abdominal CT": Task(Fingerprint(240, [512, 512, 220], (0.75, 0.75, 2)), 1, 16),
    "cardiac MR": Task(Fingerprint(200, [216, 256, 18], (1.56, 1.56, 5)), 1, 4),
    "brain MR, 4 channels": Task(Fingerprint(1000, [137, 171, 140], (1, 1, 1)), 4, 4),
    "small lesions in chest CT": Task(Fingerprint(60, [512, 512, 252], (0.79, 0.79, 1.24)), 1, 2),
}


def plan(task: Task, card_gb: float) -> tuple[Any, float]:
    settings = {"device": "cuda", "precision": "bf16", "device_memory_gb": card_gb}
    usual = {name: value for name, (value, _) in USUAL_AND_WIDEST.items()}
    settings |= {"augment": usual | dict.fromkeys(FULL_STRENGTH, 1)}
    config = Request.read("segment", settings | {"augment.flip": [0, 0, 0]}).config()
    memory_gb = partial(segmenter_memory_gb, channels=task.channels, classes=task.classes)
    config, _ = plan_training(config, task.scans, Resources.of(config), memory_gb)
    return config, memory_gb(config, config.batch_size)


def simulated_step(task: Task, config: Any, simulated_cuda: Any) -> tuple[float, int]:
    """Returns the peak GB of two whole steps, from augmentation to update, and the parameters."""
    rng, shape = np.random.default_rng(0), tuple(task.scans.shape)
    scan, samples = np.broadcast_to(np.float32(0), (task.channels, *shape)), []
    for _ in range(config.batch_size):
        at = patches.draw_location(
            shape, config.crop, task.scans.spacing_mm, None, config.augment, rng
        )
        sample = patches.patch_sample(scan, at, config.augment, rng)
        samples.append(sample | {"classes": patches.read_box(scan[:1], at)})
    batch = collate_samples(samples, patches.PATCH_RAGGED_KEYS)

    training = object.__new__(SegmentTraining)  # its loss needs no data
    training.config, training.train_size = config, task.scans.cases
    hardware, objective = Hardware(torch.device("cuda", 0), "bf16"), BatchDice(training)
    with torch.device("meta"):
        encoder = ResidualUNetEncoder(config.tree(), task.channels)
        network = EncoderDecoder(encoder, task.classes, config.supervised_scales)
    with simulated_cuda(values=False) as gpu:
        hardware.place(network.to_empty(device=hardware.device))
        optimizer = build_optimizer(network, config.optimizer)
        scaler = torch.GradScaler("cuda", enabled=False)
        exchange = GradientExchange(network, overlaps=True)
        for _ in range(2):
            optimizer.zero_grad()
            moved = hardware.move(batch, objective.on_host)
            backward(objective, network, [moved], config.batch_size, hardware, scaler, exchange)
            optimizer.step()
    return gpu.peak / 1e9, sum(weight.numel() for weight in network.parameters())


def nnunet_plans(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    requests = [
        [*vars(task.scans).values(), task.channels, task.classes, row["card_gb"]]
        for row in rows
        for task in [TASKS[row["task"]]]
    ]
    command = [
        peers_python(),
        Path(__file__).parent / "peers/nnunet_plans.py",
        json.dumps(requests),
    ]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulator", required=True, help="the folder that holds simcuda.py")
    parser.add_argument("--only", nargs="+", choices=TASKS, default=[*TASKS])
    parser.add_argument("--cards", nargs="+", type=float, default=[8, 24, 80])
    parser.add_argument("--json", action="store_true", help="print medloom's plans alone")
    options = parser.parse_args()
    sys.path.append(options.simulator)
    from simcuda import simulated_cuda

    rows = []
    for name in options.only:
        for card_gb in options.cards:
            config, memory_gb = plan(TASKS[name], card_gb)
            simulated_gb, parameters = simulated_step(TASKS[name], config, simulated_cuda)
            rows.append(
                {"task": name, "card_gb": card_gb, "patch": config.crop, "batch": config.batch_size}
                | {"parameters": parameters, "memory_gb": memory_gb, "simulated_gb": simulated_gb}
            )
    if options.json:
        return print(json.dumps(rows))
    for row, peer in zip(rows, nnunet_plans(rows), strict=True):
        ours, theirs = (
            f"{format_size(p['patch'])}, batch {p['batch']}, {p['parameters'] / 1e6:.0f} M"
            for p in (row, peer)
        )
        memory = f"{row['memory_gb']:.1f} | {row['simulated_gb']:.1f}"
        print(f"| {row['task']} | {row['card_gb']:g} | {theirs} | {ours} | {memory} |")


if __name__ == "__main__":
    main()
