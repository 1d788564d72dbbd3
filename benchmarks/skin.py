"""Measures the AUROC, time and memory of the small 2D recipes on a table with a `val` split.

python benchmarks skin TABLE OUT byol        byol-small for 10 minutes
python benchmarks skin TABLE OUT imagenet    classify-small from ImageNet, 5 minutes
python benchmarks skin TABLE OUT chain       after `byol`: classify-small from it, 5 minutes
python benchmarks skin TABLE OUT compare     after `byol`: linear probes of it and of ImageNet's
python benchmarks skin TABLE OUT twins       after `byol` with seeds 0 and 1: probes of the two
"""

import argparse
from pathlib import Path

from timing import timed

import medloom

IMAGENET = "timm:resnet18.a1_in1k"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("what", choices=["byol", "imagenet", "chain", "compare", "twins"])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    data, out, seed = options.data, options.out, options.seed
    folder, encoder = out / f"{options.what}-{seed}", out / f"byol-{seed}"
    arguments = {
        "byol": ["train", "byol-small", "--minutes", 10, "--seed", seed],
        "imagenet": ["train", "classify-small", "--init", IMAGENET, "--minutes", 5, "--seed", seed],
        "chain": ["train", "classify-small", "--init", encoder, "--minutes", 5, "--seed", seed],
        "compare": ["compare", encoder, IMAGENET],
        "twins": ["compare", out / "byol-0", out / "byol-1"],
    }[options.what]
    print(f"{folder.name}: {timed(*arguments, '--data', data, '--out', folder)}", flush=True)
    if "classify-small" in arguments:
        print(medloom.evaluate(folder, data, split="val"))


if __name__ == "__main__":
    main()
