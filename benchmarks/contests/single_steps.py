"""Training steps, timed in this process."""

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
from steps.counting import flops_of, product_rate, seconds_of
from steps.measure import compare
from support.runs import training_of

CPU = torch.device("cpu")
TURNS, STEP_TURNS = 3, 5
TIMED_S = 5
PUBLISHED = {"hyspark": 2.5, "ace-lora": 2, "sat-nano": 1.5}
SMALL = {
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
    for recipe, target in PUBLISHED.items():
        found = compare(recipe, Hardware(CPU, setting.precision), STEP_TURNS, setting.scratch)
        cells = found.row()
        yield Row(
            f"A step of `{recipe}`, {found.sample}",
            f"plain: {cells['Plain']}",
            f"{cells['medloom']}; {cells['Of peak FLOP/s']} of peak FLOP/s",
            f"{cells['Speed']} times",
            f"{target} times",
            median(found.speeds) >= target,
        )


def simsiam(setting: Setting, batch: int = 8, steps: int = 2) -> Iterator[Row]:
    skin, hardware = setting.data / "skin", Hardware(CPU, setting.precision)
    training = training_of("simsiam", skin, {"batch_size": batch, "steps": 1000})
    rival = setting.peer("byol_pytorch_simsiam.py", skin / "images", batch, steps)
    with hardware.configured(torch.get_num_threads(), tf32=False):
        step = _stepping(training, hardware)
        turns = [
            (float(subprocess.check_output(rival)), seconds_of(step, CPU, steps))
            for _ in range(TURNS)
        ]
        flops, rate = flops_of(step), product_rate(hardware)
    theirs, ours = (batch / median(own) for own in zip(*turns, strict=True))
    yield Row(
        f"SimSiam, DenseNet-121, {batch} of 224 × 224",
        f"byol-pytorch: {theirs:.2f} images/s",
        f"{ours:.2f} images/s; {flops * ours / batch / rate:.0%} of peak FLOP/s",
        f"{ours / theirs:.2f} times",
        "1.5 times",
        ours / theirs >= 1.5,
    )


def lightly(setting: Setting) -> Iterator[Row]:
    script = [setting.peers_python, PEERS.parent / "byol_speed.py", setting.data / "skin"]
    options = ["--precision", setting.precision, "--turns", "10"]
    printed = subprocess.check_output([*script, *options], text=True)
    rates = {
        name: float(own) for name, own in re.findall(r"(?m)^(.+?) +([\d.]+) images/s;", printed)
    }
    theirs, ours = rates["lightly, tuned"], rates["medloom"]
    yield Row(
        "BYOL, ResNet-18, 64 of 64 × 64, from JPEG files",
        f"lightly: {theirs:.0f} images/s",
        f"{ours:.0f} images/s",
        f"{ours / theirs:.2f} times",
        "faster",
        ours > theirs,
    )


def data_shares(setting: Setting) -> Iterator[Row]:
    hardware = Hardware(CPU, setting.precision)
    for recipe, folders in SMALL.items():
        training = training_of(recipe, [setting.data / own for own in folders], {"steps": 1000})
        with hardware.configured(torch.get_num_threads(), tf32=False):
            step, data_alone = _stepping(training, hardware), _stepping(training, hardware, False)
            repeats = max(1, round(TIMED_S / TURNS / seconds_of(step, CPU)))
            turns = [
                [seconds_of(own, CPU, repeats) for own in (data_alone, step)] for _ in range(TURNS)
            ]
        data_s, step_s = map(median, zip(*turns, strict=True))
        took = f"{1000 * data_s:.1f} of {1000 * step_s:.0f} ms"
        share = data_s / step_s
        yield Row(f"Data in a step of `{recipe}`", "", took, f"{share:.1%}", "5%", share < 0.05)


def _stepping(training: Any, hardware: Hardware, learns: bool = True) -> Any:
    """At each call it takes a step of the last stage, or only reads and augments its batches."""
    config, last = training.config, training.config.steps - 1
    trainer = Trainer(training, config, hardware) if learns else None
    batches = load_steps(training, config, count(last, -1))
    objectives = [own.objective for own in updates_of_step(training, config, last, config.steps)]

    def step() -> None:
        if trainer:
            trainer.update(next(batches), last, config.steps)
        else:
            for own, batch in zip(objectives, next(batches), strict=True):
                own.augment(hardware.move(batch, own.on_host))

    step()  # it also allocates memory, and chooses kernels
    return step
