"""Times single training steps in this process."""

import re
import subprocess
from collections.abc import Iterator
from itertools import count
from statistics import median
from typing import Any

import torch

from medloom.engine.batches import load_steps, updates_of_step
from medloom.engine.hardware import Hardware
from medloom.engine.trainer import Trainer

from contests.setting import PEERS, Row, Setting
from steps.counting import count_flops, peak_flops_per_s, time_function
from steps.measure import compare
from support.runs import training_of

CPU = torch.device("cpu")
TURNS, STEP_TURNS = 3, 5
TIMED_S = 5
TARGET_SPEEDUPS = {"hyspark": 2.5, "ace-lora": 2, "sat-nano": 1.5}
SMALL_RECIPE_DATA = {
    "byol-small": ["skin"],
    "simsiam-small": ["skin"],
    "classify-small": ["skin"],
    "ace-lora-small": ["chest"],
    "hyspark-small": ["hippocampus"],
    "segment-small": ["hippocampus"],
    "sat-small": ["hippocampus", "abdomen"],
    "sat-knowledge-small": ["knowledge", "abdomen"],
}


def published_steps(setting: Setting) -> Iterator[Row]:
    for recipe, target in TARGET_SPEEDUPS.items():
        comparison = compare(recipe, Hardware(CPU, setting.precision), STEP_TURNS, setting.scratch)
        cells = comparison.row()
        yield Row(
            f"A step of `{recipe}`, {comparison.sample}",
            f"plain: {cells['Plain']}",
            f"{cells['medloom']}; {cells['Of peak FLOP/s']} of peak FLOP/s",
            f"{cells['Speed']} times",
            f"{target} times",
            median(comparison.speedups) >= target,
        )


def simsiam(setting: Setting, batch: int = 8, steps: int = 2) -> Iterator[Row]:
    skin, hardware = setting.data / "skin", Hardware(CPU, setting.precision)
    training = training_of("simsiam", skin, {"batch_size": batch, "steps": 1000})
    peer = setting.peer("byol_pytorch_simsiam.py", skin / "images", batch, steps)
    with hardware.configured(torch.get_num_threads(), tf32=False):
        step = _step_function(training, hardware)
        turns = [
            (float(subprocess.check_output(peer)), time_function(step, CPU, steps))
            for _ in range(TURNS)
        ]
        flops, rate = count_flops(step), peak_flops_per_s(hardware)
    peer_throughput, throughput = (batch / median(timings) for timings in zip(*turns, strict=True))
    yield Row(
        f"SimSiam, DenseNet-121, batch {batch} at 224 × 224",
        f"byol-pytorch: {peer_throughput:.2f} images/s",
        f"{throughput:.2f} images/s; {flops * throughput / batch / rate:.0%} of peak FLOP/s",
        f"{throughput / peer_throughput:.2f} times",
        "1.5 times",
        throughput / peer_throughput >= 1.5,
    )


def lightly(setting: Setting) -> Iterator[Row]:
    script = [setting.peers_python, PEERS.parent / "byol_speed.py", setting.data / "skin"]
    options = ["--precision", setting.precision, "--turns", "10"]
    output = subprocess.check_output([*script, *options], text=True)
    rates = {
        name: float(rate) for name, rate in re.findall(r"(?m)^(.+?) +([\d.]+) images/s;", output)
    }
    peer_throughput, throughput = rates["lightly, tuned"], rates["medloom"]
    yield Row(
        "BYOL, ResNet-18, batch 64 at 64 × 64, from JPEG files",
        f"lightly: {peer_throughput:.0f} images/s",
        f"{throughput:.0f} images/s",
        f"{throughput / peer_throughput:.2f} times",
        "faster",
        throughput > peer_throughput,
    )


def data_shares(setting: Setting) -> Iterator[Row]:
    hardware = Hardware(CPU, setting.precision)
    for recipe, folders in SMALL_RECIPE_DATA.items():
        training = training_of(recipe, [setting.data / name for name in folders], {"steps": 1000})
        with hardware.configured(torch.get_num_threads(), tf32=False):
            step, data_only = (
                _step_function(training, hardware),
                _step_function(training, hardware, False),
            )
            repeats = max(1, round(TIMED_S / TURNS / time_function(step, CPU)))
            turns = [
                [time_function(timed, CPU, repeats) for timed in (data_only, step)]
                for _ in range(TURNS)
            ]
        data_s, step_s = map(median, zip(*turns, strict=True))
        times = f"{1000 * data_s:.1f} of {1000 * step_s:.0f} ms"
        fraction = data_s / step_s
        yield Row(
            f"Data loading in a step of `{recipe}`",
            "",
            times,
            f"{fraction:.1%}",
            "5%",
            fraction < 0.05,
        )


def _step_function(training: Any, hardware: Hardware, trains: bool = True) -> Any:
    """Returns a function that takes a step of the last stage, or only loads and augments data."""
    config, last = training.config, training.config.steps - 1
    trainer = Trainer(training, config, hardware) if trains else None
    batches = load_steps(training, config, count(last, -1))
    objectives = [
        update.objective for update in updates_of_step(training, config, last, config.steps)
    ]

    def step() -> None:
        if trainer:
            trainer.update(next(batches), last, config.steps)
        else:
            for objective, batch in zip(objectives, next(batches), strict=True):
                objective.augment(hardware.move(batch, objective.on_host))

    step()  # a warm-up, which allocates memory and chooses kernels
    return step
