"""Times a step of each small recipe, and `predict`, by turns against another version of medloom.

    python benchmarks/step_times.py DATA --against a118fef
    python benchmarks/step_times.py DATA --without adamw --only segment-small

The other version is an earlier commit, or this one without one of its CPU workarounds. Each version
lives in a process of its own, and only one of them works at a time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

ROOT = Path(__file__).parents[1]
RUNS = {  # the recipe, its data, and the number of steps
    "hyspark-small": ("hyspark-small", "heart", 20),
    "segment-small": ("segment-small", "heart", 40),
    "segment-small, 2D": ("segment-small", "skin-masks/10-labelled.csv", 20),
    "byol-small": ("byol-small", "skin", 30),
    "simsiam-small": ("simsiam-small", "skin", 30),
    "classify-small": ("classify-small", "skin", 60),
    "ace-lora-small": ("ace-lora-small", "chest", 6),
    "sat-knowledge-small": ("sat-knowledge-small", "knowledge/anatomy.json", 12),
    "sat-small": ("sat-small", "hippocampus", 20),
}
PREDICTIONS = {  # the run whose model predicts, its data, and the number of scans
    "predict, masks": ("segment-small", "heart", 20),
    "predict, labels": ("classify-small", "skin", 500),
}


def disable(workaround: str) -> None:
    import torch

    target, plain = {
        "adamw": ("medloom.engine.adamw.AdamW._init_group", torch.optim.AdamW._init_group),
        "heap": ("medloom.engine.hardware.keeping_freed_memory", nullcontext),
        "attention": ("medloom.networks.ops.attention.maps_are_faster", lambda _: False),
    }[workaround]
    patch(target, plain).start()


def step_seconds(name: str, data: Path, out: Path, precision: str) -> float:
    import medloom

    recipe, source, steps = RUNS[name]
    brief = {"validation_cases": 1, "validate_every": steps, "save_every": steps}
    run = medloom.train(recipe, data / source, out, steps=steps, precision=precision, set=brief).run
    times = [json.loads(line)["time"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    # The first steps also allocate memory and choose kernels.
    return median(later - earlier for earlier, later in pairwise(times[steps // 5 :]))


def predict_seconds(name: str, data: Path, out: Path, precision: str) -> float:
    import medloom

    run, source, count = PREDICTIONS[name]
    if not (model := out.parent / f"{run}-model").exists():
        step_seconds(run, data, model, precision)
    scans = sorted((data / source).glob("images*/*"))[:count]
    began = time.perf_counter()
    medloom.predict(model, scans, out, precision=precision)
    return time.perf_counter() - began


def serve(options: argparse.Namespace) -> None:
    """Answers each name on stdin with its seconds."""
    if options.without:
        disable(options.without)
    for turn, line in enumerate(sys.stdin):
        measure = step_seconds if line.strip() in RUNS else predict_seconds
        out = options.serve / str(turn)
        print(measure(line.strip(), options.data, out, options.precision), flush=True)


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


def ask(version: Any, name: str) -> float:
    print(name, file=version.stdin, flush=True)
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
    parser.add_argument("--turns", type=int, default=3)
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
        print("| Work | Other, s | Current, s | Speed (range over turns) |\n|---|---|---|---|")
        for name in options.only or [*RUNS, *PREDICTIONS]:
            times: dict[Any, list[float]] = {other: [], current: []}
            for turn in range(options.turns):
                for version in (current, other) if turn % 2 else (other, current):
                    times[version].append(ask(version, name))
            speeds = [a / b for a, b in zip(times[other], times[current], strict=True)]
            print(
                f"| {name} | {median(times[other]):.3g} | {median(times[current]):.3g} "
                f"| {median(speeds):.2f} ({min(speeds):.2f} to {max(speeds):.2f}) |",
                flush=True,
            )
        for version in (other, current):
            version.communicate()


if __name__ == "__main__":
    main()
