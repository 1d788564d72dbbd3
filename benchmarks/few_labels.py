"""Measures what the unlabelled scans add to `segment-small`, and how well `predict` ranks masks.

Each DATA has a few training masks, further training scans without one, and a `val` split. With
`--patients`, the other masks of a labelled data set are hidden, and each seed draws its own
patients. A run is kept in OUT, so the same command continues after an interruption. Run nothing
else meanwhile.
"""

import argparse
import csv
import shutil
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from scipy.stats import spearmanr
from timing import timed

import medloom
from medloom.data.discover import discover
from medloom.data.settings import data_settings
from medloom.io.files import read_json, write_json


def review_of(run: Path, data: Path, per_case: list[dict]) -> tuple[float, int]:
    """Returns the rank correlation of confidence with Dice on `val`, and the number flagged."""
    cases = discover(data_settings(data, None)).cases
    scans = [case.images[0] for case in cases if case.split == "val"]
    medloom.predict(run, scans, masks := run.with_name(f"{run.name}-masks"))
    with (masks / "review.csv").open() as file:
        rows = [*csv.DictReader(file)]
    dice = defaultdict(list)
    for row in per_case:
        dice[row["case"]].append(row["dice"])
    pairs = [(float(row["confidence"]), fmean(dice[row["case"]])) for row in rows]
    return spearmanr(pairs).statistic, sum(bool(row["flags"]) for row in rows)


def raw_dice(run: Path, data: Path) -> float:
    """Scores the model without its postprocessing, which the masks of `val` helped to choose."""
    with TemporaryDirectory() as folder:
        model = shutil.copytree(run / "model", Path(folder) / "model")
        removed = {"single_piece_labels": [], "single_piece_foreground": False}
        write_json(model / "config.json", read_json(model / "config.json") | removed)
        return float(medloom.evaluate(model, data, split="val").metrics["dice"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("data", type=Path, nargs="+", metavar="DATA")
    parser.add_argument("--patients", type=int)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--unlabelled", nargs="+", default=["ignore", "auto"])
    options = parser.parse_args()
    print("| Data | Seed | unlabelled | Seconds | Dice | Raw Dice | Rank correlation | Flagged |")
    for data, seed, use in product(options.data, range(options.seeds), options.unlabelled):
        name = f"{data.stem}-{options.patients}" if options.patients else data.stem
        run = options.out / f"{name}-{options.minutes:g}-{use}-{seed}"
        flags = ["--minutes", options.minutes, "--seed", seed, f"--set=unlabelled={use}"]
        if options.patients:
            flags += [f"--set=data.labelled_patients={options.patients}"]
            flags += [f"--set=data.share_seed={seed}"]
        cost = timed("train", "segment-small", "--data", data, "--out", run, *flags)
        result = medloom.evaluate(run, data, split="val")
        row = f"| {name} | {seed} | {use} | {cost.seconds:.0f} | {result.metrics['dice']:.4f} |"
        correlation, flagged = review_of(run, data, result.per_case)
        row += f" {raw_dice(run, data):.4f} | {correlation:.2f} | {flagged} of {result.cases} |"
        print(row, flush=True)


if __name__ == "__main__":
    main()
