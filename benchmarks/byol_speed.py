"""Measures BYOL's images per second in lightly, in medloom, and without data loading.

    pip install lightly
    python benchmarks byol_speed TABLE [--backbone resnet18] [--size 64] [--batch 64]

The time runs from reading the JPEG files to the optimiser step. All variants have the same
backbone, heads, augmentation, optimiser and precision, and are timed alternately in one process.
"""

import argparse
import copy
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import chain, count, repeat
from pathlib import Path
from statistics import median
from typing import Any

import torch
from PIL import Image
from torch import nn

from medloom.engine.batches import load_steps
from medloom.engine.hardware import Hardware
from medloom.engine.heap import keeping_freed_memory
from medloom.engine.logs import Logs
from medloom.engine.trainer import Trainer
from medloom.io.run_folder import RunFolder
from medloom.methods.byol.method import view_loss
from medloom.networks.encoders.families import encoder_of
from medloom.networks.encoders.image import feature_width
from medloom.training.cases import build_training, fit_preprocessor, select_training_cases
from medloom.training.config import configure
from medloom.training.request import Request

Step = Callable[[], None]


def medloom_step(trainer: Trainer, folder: Path) -> Step:
    """Returns a step as the training loop takes it, with logging and collapse monitoring."""
    batches = enumerate(load_steps(trainer.method, trainer.settings, count()))
    logs = Logs(RunFolder(folder), 0)

    def step() -> None:
        index, batch = next(batches)
        logs.write(index + 1, time.time(), trainer.update(batch, index, 10**6))

    return step


def network_only_step(trainer: Any) -> Step:
    [batch] = next(load_steps(trainer.method, trainer.settings, count()))
    batch = trainer.hardware.move(batch, trainer.method.on_host)
    views = list(trainer.method.augment(batch).values())

    def step() -> None:
        trainer.optimizer.zero_grad()
        with trainer.hardware.autocast():
            _, predictions, targets = trainer.network(views)
        (view_loss(predictions, targets) / len(views[0])).backward()
        trainer.optimizer.step()
        trainer.network.move_target(0.99)

    return step


class Jpegs(torch.utils.data.Dataset):
    def __init__(self, paths: list[Path], transform: Callable) -> None:
        self.paths, self.transform = paths, transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> list[torch.Tensor]:
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


def lightly_batches(training: Any, workers: int) -> Iterator[list[torch.Tensor]]:
    from lightly import transforms

    config, views = training.config, training.config.views
    shared_options = {
        "input_size": config.images.size,
        "min_scale": views.area[0],
        "cj_prob": views.jitter,
        "cj_bright": views.brightness,
        "cj_contrast": views.contrast,
        "cj_sat": views.saturation,
        "cj_hue": views.hue,
        "random_gray_scale": views.grey,
        "gaussian_blur": views.blur[0],
        "solarization_prob": 0,
        "rr_prob": float(views.rotation_degrees > 0),
        "rr_degrees": views.rotation_degrees,
    }
    transform = transforms.BYOLTransform(
        transforms.BYOLView1Transform(**shared_options),
        transforms.BYOLView2Transform(**shared_options),
    )
    images = Jpegs([image.checked.case.images[0] for image in training.data.train], transform)
    loader = torch.utils.data.DataLoader(
        images, config.batch_size, shuffle=True, drop_last=True, num_workers=workers
    )
    return chain.from_iterable(repeat(loader))


def lightly_step(training: Any, hardware: Hardware, workers: int, tuned: bool) -> Step:
    """`tuned` adds channels last and a fused optimiser, which lightly's examples leave out."""
    from lightly.loss import NegativeCosineSimilarity
    from lightly.models.modules import BYOLPredictionHead, BYOLProjectionHead
    from lightly.models.utils import update_momentum

    heads, backbone = training.config.heads, encoder_of(training.info).module
    layout = torch.channels_last if tuned else torch.contiguous_format
    projector = BYOLProjectionHead(feature_width(backbone), heads.hidden_width, heads.width)
    online = nn.Sequential(backbone, projector).to(memory_format=layout)
    predictor = BYOLPredictionHead(heads.width, heads.predictor_width, heads.width)
    target, distance = copy.deepcopy(online).requires_grad_(False), NegativeCosineSimilarity()
    parameters = [*online.parameters(), *predictor.parameters()]
    optimizer = torch.optim.AdamW(parameters, training.config.optimizer.lr, fused=tuned)
    batches = lightly_batches(training, workers)

    def step() -> None:
        first, second = (views.contiguous(memory_format=layout) for views in next(batches))
        update_momentum(online, target, 0.99)
        optimizer.zero_grad()
        with hardware.autocast():
            loss = distance(predictor(online(first)), target(second))
            loss = loss + distance(predictor(online(second)), target(first))
        loss.backward()
        optimizer.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data")
    parser.add_argument("--recipe", default="byol")
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--workers", type=int, default=0, help="workers of lightly's data loader")
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--precision", default="fp32")
    options = parser.parse_args()
    scratch = tempfile.TemporaryDirectory()
    folder = Path(scratch.name)
    os.environ |= {"MEDLOOM_CACHE": str(folder), "LIGHTLY_DID_VERSION_CHECK": "True"}

    settings = {"data.sources": [options.data], "backbone.name": options.backbone, "workers": 0}
    settings |= {"images.size": options.size, "batch_size": options.batch, "device": "cpu"}
    config, _ = configure(Request.read(options.recipe, settings))
    start = time.perf_counter()
    training = build_training(
        *fit_preprocessor(config, select_training_cases(config, None), None), None
    )
    caching_s = (time.perf_counter() - start) / (training.train_size + training.validation_size)

    hardware = Hardware(torch.device("cpu"), options.precision)

    def trainer() -> Trainer:
        return Trainer(training, training.config, hardware)

    steps = {
        "lightly": lightly_step(training, hardware, options.workers, tuned=False),
        "lightly, tuned": lightly_step(training, hardware, options.workers, tuned=True),
        "medloom": medloom_step(trainer(), folder),
        "network alone": network_only_step(trainer()),
    }
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for turn in range(-2, options.turns):  # the first two also allocate memory and choose kernels
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            if turn >= 0:
                seconds[name].append(time.perf_counter() - start)

    for name, timings in seconds.items():
        ratios = [theirs / ours for theirs, ours in zip(timings, seconds["medloom"], strict=True)]
        throughput = options.batch / median(timings)
        print(
            f"{name:<16}{throughput:8.1f} images/s; medloom is {median(ratios):.3f} times as fast"
        )
    first_epoch = 1 / (median(seconds["medloom"]) / options.batch + caching_s)
    print(f"medloom checks and caches an image once, in {1000 * caching_s:.1f} ms.")
    print(f"Including that, its first epoch runs at {first_epoch:.1f} images/s.")


if __name__ == "__main__":
    with keeping_freed_memory():  # as in every medloom run; here lightly benefits too
        main()
