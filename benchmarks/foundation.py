"""Measures what a pretrained DINOv2 gives on dermoscopy, for whole commands and several seeds.

python benchmarks foundation DATA OUT [--only NAME]... [--seeds N]

DATA holds `skin/metadata.csv` and `skin-masks/10-labelled.csv`. Each run has an empty cache.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from timing import measure_command, timed

import medloom
from medloom.engine.hardware import Hardware
from medloom.engine.settings import HardwareSettings
from medloom.io.files import read_yaml

DINO = ["--init", "hf:facebook/dinov2-small"]
CLASSES, MASKS = "skin/metadata.csv", "skin-masks/10-labelled.csv"
RUNS = {
    "classes": (CLASSES, ["classify-small", *DINO, "--minutes", 5]),
    "half-time": (CLASSES, ["classify-small", *DINO, "--minutes", 2.5]),
    "timm": (CLASSES, []),
    "tenth": (CLASSES, ["classify-small", *DINO, "--minutes", 5, "--set", "data.train_share=0.1"]),
    "masks": (MASKS, ["segment-small", *DINO, "--minutes", 3]),
    "unet": (MASKS, ["segment-small", "--minutes", 3]),
}


def measure(table: Path, arguments: list[object], seed: int, out: Path) -> float:
    if arguments:
        seeds = "--seed", seed, "--set", f"data.share_seed={seed}"
        cost = timed("train", *arguments, *seeds, "--data", table, "--out", out)
        config, result = read_yaml(out / "config.yaml"), medloom.evaluate(out, table, split="val")
        about = f"{config['adapt']}, {config['steps']} steps, {cost}"
    else:
        peer = Path(__file__).parent / "peers/timm_skin.py"
        precision = Hardware.choose(HardwareSettings()).precision
        about = str(measure_command(sys.executable, peer, precision, table, 5, out))
        result = medloom.evaluate(predictions=out, data=table, split="val")
    metric, score = next(iter(result.metrics.items()))
    low, high = result.intervals[metric]
    print(f"{out.name}: {metric} {score:.4f} ({low:.3f} to {high:.3f}); {about}", flush=True)
    return score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", action="append", choices=RUNS)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for name in options.only or RUNS:
        (table, arguments), scores = RUNS[name], []
        for seed in range(options.seeds if arguments else 1):  # the peer's seed is fixed
            with tempfile.TemporaryDirectory() as os.environ["MEDLOOM_CACHE"]:
                out = options.out / f"{name}-{seed}"
                scores.append(measure(options.data / table, arguments, seed, out))
        print(f"{name}: mean {fmean(scores):.4f}", flush=True)


if __name__ == "__main__":
    main()
