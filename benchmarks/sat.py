"""Measures one `sat-small` model on three tasks, and how well it transfers to a new one.

python benchmarks sat DATA OUT tasks       train for 30 minutes; the Dice of each task
python benchmarks sat DATA OUT absent      that model's masks of structures that a scan lacks
python benchmarks sat DATA OUT transfer    from two tasks to three labelled patients of the heart

DATA holds the folders `hippocampus`, `heart`, `heart-few` and `head-neck`.
"""

import argparse
from pathlib import Path

import numpy as np
from timing import timed

import medloom
from medloom.data.discover import discover
from medloom.data.settings import data_settings

MODALITIES = {"hippocampus": "mr", "heart": "mr", "head-neck": "ct"}
HEART = ["left ventricle", "right ventricle", "myocardium"]
FACE = ["left parotid", "right parotid", "mandible", "larynx"]
ABSENT = {
    "hippocampus": [*HEART, *FACE],
    "heart": ["anterior hippocampus", "posterior hippocampus", "brainstem", *FACE],
    "head-neck": HEART,
}


def train(sources: list[Path], out: Path, minutes: float, *flags: object) -> Path:
    data = [word for source in sources for word in ("--data", source)]
    print(out.name, timed("train", "sat-small", *data, "--out", out, "--minutes", minutes, *flags))
    return out


def tasks(data: Path, out: Path) -> None:
    run = train([data / name for name in MODALITIES], out / "tasks", 30)
    for name in MODALITIES:
        print(name, medloom.evaluate(run, data / name, split="val"), sep="\n", flush=True)


def absent(data: Path, out: Path) -> None:
    for name, terms in ABSENT.items():
        cases = discover(data_settings(data / name, None)).cases
        scans = [case.images[0] for case in cases if case.split == "val"]
        options = {"prompt": terms, "modality": MODALITIES[name], "separate": True}
        result = medloom.predict(out / "tasks", scans, out / f"absent-{name}", **options)
        ml = np.array([[*volumes.values()] for volumes in result.volumes_ml.values()])
        print(
            f"{name}: of {ml.size} masks, {np.mean(ml > 0):.0%} are not empty and "
            f"{np.mean(ml > 1):.0%} exceed 1 mL; the largest has {ml.max():.1f} mL"
        )


def transfer(data: Path, out: Path) -> None:
    few = [data / "heart-few" / "3-labelled.csv"]
    source = train([data / "hippocampus", data / "head-neck"], out / "two-tasks", 6)
    scratch = train(few, out / "scratch", 3)
    tuned = train(few, out / "fine-tuned", 3, "--init", source)
    print(medloom.evaluate(scratch, few, split="val"))
    print(medloom.evaluate(tuned, few, split="val", against=scratch))


def main() -> None:
    parts = {part.__name__: part for part in (tasks, absent, transfer)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("what", choices=parts)
    options = parser.parse_args()
    parts[options.what](options.data, options.out)


if __name__ == "__main__":
    main()
