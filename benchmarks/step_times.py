"""Times a step of each small recipe, and `predict`, by turns against another version of medloom.

    python benchmarks step_times DATA --against a118fef
    python benchmarks step_times DATA --without adamw --only segment-small

The other version is an earlier commit, or this one without one of its CPU workarounds. Each version
lives in a process of its own, and only one of them works at a time. A turn is a few steps, so both
versions see the same drift in the machine's speed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext, suppress
from itertools import count, product
from pathlib import Path
from statistics import median, quantiles
from typing import Any
from unittest.mock import patch

ROOT = Path(__file__).parents[1]
RUNS = {  # the recipe, its data, and the steps in a turn
    "hyspark-small": ("hyspark-small", "heart", 2),
    "segment-small": ("segment-small", "heart", 2),
    "segment-small, 2D": ("segment-small", "skin-masks/10-labelled.csv", 2),
    "byol-small": ("byol-small", "skin", 2),
    "simsiam-small": ("simsiam-small", "skin", 2),
    "classify-small": ("classify-small", "skin", 8),
    "ace-lora-small": ("ace-lora-small", "chest", 1),
    "sat-knowledge-small": ("sat-knowledge-small", "knowledge/anatomy.json", 1),
    "sat-small": ("sat-small", "hippocampus", 2),
}
PREDICTIONS = {  # the model's recipe, its data, and the scans in a turn
    "predict, masks": ("segment-small", "heart", 2),
    "predict, labels": ("classify-small", "skin", 200),
}


def disable(workaround: str) -> None:
    import torch

    target, plain = {
        "adamw": ("medloom.engine.adamw.AdamW._init_group", torch.optim.AdamW._init_group),
        "heap": ("medloom.engine.hardware.keeping_freed_memory", nullcontext),
        "attention": ("medloom.networks.ops.attention.explicit_is_faster", lambda _: False),
    }[workaround]
    patch(target, plain).start()


class Finished(Exception):
    """The work has had all its turns."""


def end_turn(seconds: float) -> None:
    """Reports a turn, and waits for the next."""
    print(seconds, flush=True)
    if input() == "stop":
        raise Finished


def take_steps(name: str, data: Path, out: Path, precision: str) -> None:
    """Runs the real command, which a hook on the optimizer pauses between turns."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    import medloom

    recipe, source, steps_per_turn = RUNS[name]
    steps, began = count(1), time.perf_counter()

    def pause(*_: object) -> None:
        nonlocal began
        if next(steps) % steps_per_turn == 0:
            end_turn((time.perf_counter() - began) / steps_per_turn)
            began = time.perf_counter()

    endless = dict.fromkeys(("steps", "validate_every", "save_every"), 10_000)
    with register_optimizer_step_post_hook(pause):
        medloom.train(recipe, data / source, out, precision=precision, set=endless)


def predict(name: str, data: Path, out: Path, precision: str) -> None:
    import medloom

    recipe, source, scans_per_turn = PREDICTIONS[name]
    brief = {"steps": 1, "validation_cases": 1, "precision": precision}
    model = medloom.train(recipe, data / source, out / "run", set=brief).model
    scans = sorted((data / source).glob("images/*"))[:scans_per_turn]
    for turn in count():
        began = time.perf_counter()
        medloom.predict(model, scans, out / str(turn), precision=precision)
        end_turn(time.perf_counter() - began)


def serve(options: argparse.Namespace) -> None:
    """Does the work that each line of stdin names."""
    if options.without:
        disable(options.without)
    for number, name in enumerate(map(str.strip, sys.stdin)):
        work = take_steps if name in RUNS else predict
        with suppress(Finished):
            work(name, options.data, options.serve / str(number), options.precision)


def start(options: argparse.Namespace, source: Path, folder: Path, *flags: str) -> Any:
    folder.mkdir()
    words = [options.data, "--precision", options.precision, "--serve", folder, *flags]
    with (folder / "stderr.txt").open("w") as log:
        return subprocess.Popen(
            [sys.executable, __file__, *words],
            env=os.environ | {"PYTHONPATH": str(source)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )


def ask(version: Any, request: str) -> float:
    print(request, file=version.stdin, flush=True)
    if not (answer := version.stdout.readline()):
        folder = Path(version.args[version.args.index("--serve") + 1])
        sys.exit((folder / "stderr.txt").read_text()[-2000:])
    return float(answer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--against", metavar="COMMIT")
    parser.add_argument("--without", choices=("adamw", "heap", "attention"))
    parser.add_argument("--only", nargs="+", choices=[*RUNS, *PREDICTIONS])
    parser.add_argument("--turns", type=int, default=30)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options)
    if bool(options.against) == bool(options.without):
        parser.error("give either --against or --without")
    with tempfile.TemporaryDirectory() as scratch:
        folder, flags = Path(scratch), ["--without", options.without] if options.without else []
        if options.against:
            archive = subprocess.check_output(["git", "archive", options.against, "src"], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        other = start(options, (ROOT if flags else folder) / "src", folder / "other", *flags)
        current = start(options, ROOT / "src", folder / "current")
        print("| Work | Other, s | Current, s | Speed (quartiles) |\n|---|---|---|---|")
        for name in options.only or [*RUNS, *PREDICTIONS]:
            # The first turns also load the data, allocate memory and choose kernels.
            for request, version in product((name, "next", "next"), (other, current)):
                ask(version, request)
            times: dict[Any, list[float]] = {other: [], current: []}
            for turn in range(options.turns):
                for version in (current, other) if turn % 2 else (other, current):
                    times[version].append(ask(version, "next"))
            for version in times:
                print("stop", file=version.stdin, flush=True)
            speeds = [a / b for a, b in zip(times[other], times[current], strict=True)]
            low, middle, high = quantiles(speeds)
            print(
                f"| {name} | {median(times[other]):.3g} | {median(times[current]):.3g} "
                f"| {middle:.2f} ({low:.2f} to {high:.2f}) |",
                flush=True,
            )
        for version in (other, current):
            version.communicate()


if __name__ == "__main__":
    main()
