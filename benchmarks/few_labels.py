"""Measures what the unlabelled scans add to `segment-small`, and how well `predict` ranks masks.

Each TABLE has a few training masks, further training scans without one, and a `val` split. A run
is kept in OUT, so the same command continues after an interruption. Run nothing else meanwhile.
"""

import argparse
import csv
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import fmean

from scipy.stats import spearmanr
from timing import timed

import medloom


def review_of(run: Path, table: Path, per_case: list[dict]) -> tuple[float, int]:
    """Returns the rank correlation of confidence with Dice on `val`, and the number flagged."""
    with table.open() as file:
        scans = [table.parent / r["image"] for r in csv.DictReader(file) if r["split"] == "val"]
    medloom.predict(run, scans, masks := run.with_name(f"{run.name}-masks"))
    with (masks / "review.csv").open() as file:
        rows = [*csv.DictReader(file)]
    dice = defaultdict(list)
    for row in per_case:
        dice[row["case"]].append(row["dice"])
    pairs = [(float(row["confidence"]), fmean(dice[row["case"]])) for row in rows]
    return spearmanr(pairs).statistic, sum(bool(row["flags"]) for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("tables", type=Path, nargs="+", metavar="TABLE")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--unlabelled", nargs="+", default=["ignore", "auto"])
    options = parser.parse_args()
    print("| Data | Seed | unlabelled | Dice | Rank correlation | Flagged |")
    for table, seed, use in product(options.tables, range(options.seeds), options.unlabelled):
        run = options.out / f"{table.stem}-{options.minutes:g}-{use}-{seed}"
        flags = "--minutes", options.minutes, "--seed", seed, "--set", f"unlabelled={use}"
        timed("train", "segment-small", "--data", table, "--out", run, *flags)
        result = medloom.evaluate(run, table, split="val")
        correlation, flagged = review_of(run, table, result.per_case)
        print(
            f"| {table.stem} | {seed} | {use} | {result.metrics['dice']:.4f} | {correlation:.2f} "
            f"| {flagged} of {result.cases} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
