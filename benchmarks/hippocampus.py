"""Measures the Dice, time and memory of the small recipes on a data set with a `val` split.

python benchmarks/hippocampus.py DATA OUT scratch    segment-small for 10 minutes
python benchmarks/hippocampus.py DATA OUT chain      hyspark-small, then segment-small, 10 each
python benchmarks/hippocampus.py DATA OUT compare    after `chain`: pre-trained against scratch
"""

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
from timing import timed

import medloom
from medloom.tasks.intervals import estimate, with_interval

COMPARED_STEPS = 500


def train_for_ten_minutes(recipe: str, data: Path, run: Path, *flags: object) -> None:
    cost = timed("train", recipe, "--data", data, "--out", run, "--minutes", 10, *flags)
    print(f"{run.name}: {cost}", flush=True)
    if recipe.startswith("segment"):
        print(medloom.evaluate(run, data, split="val"), flush=True)


def compare(data: Path, out: Path, seeds: int) -> None:
    """The runs differ only in the encoder's initial weights."""
    inits = {
        "scratch": ["--set=network=hybrid", "--set=optimizer.name=adamw"],
        "pre-trained": ["--init", out / "pre"],
    }
    sizes = {"5": ["--set", "data.train_cases=5"], "all": []}

    def train(seed: int, size: str, init: str) -> None:
        settings = ["--steps", COMPARED_STEPS, "--seed", seed, "--set", "threads=1"]
        settings += ["--set", "validation_cases=1", *sizes[size], *inits[init]]
        timed(
            "train",
            "segment-small",
            "--data",
            data,
            "--out",
            out / f"{size}-{init}-{seed}",
            *settings,
        )

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda run: train(*run), product(range(seeds), sizes, inits)))

    for size in sizes:
        dice = {}
        for init in inits:
            results = [
                medloom.evaluate(out / f"{size}-{init}-{seed}", data, split="val")
                for seed in range(seeds)
            ]
            by_seed = [[row["dice"] for row in result.per_case] for result in results]
            labels = len(results[0].labels)
            dice[init] = np.mean(by_seed, axis=0).reshape(-1, labels)
            patients = [row["patient"] for row in results[0].per_case[::labels]]
            seed_means = json.dumps(np.nanmean(by_seed, axis=1).round(3).tolist())
            print(
                f"{size} cases, {init}: {with_interval(estimate(dice[init], patients))}, "
                f"by seed {seed_means}"
            )
        gain = estimate(dice["pre-trained"] - dice["scratch"], patients, (-1, 1))
        print(f"{size} cases, paired gain: {with_interval(gain)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("what", choices=["scratch", "chain", "compare"])
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    data, out = options.data, options.out
    if options.what == "scratch":
        train_for_ten_minutes("segment-small", data, out / "scratch")
    elif options.what == "chain":
        train_for_ten_minutes("hyspark-small", data, out / "pre")
        train_for_ten_minutes("segment-small", data, out / "seg", "--init", out / "pre")
    else:
        compare(data, out, options.seeds)


if __name__ == "__main__":
    main()
