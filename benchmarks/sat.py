"""Measures the Dice of one `sat-small` model on the hippocampus and on three abdominal CTs.

python benchmarks/sat.py DATA OUT terms     sat-knowledge-small, with --minutes 5
python benchmarks/sat.py DATA OUT sat       sat-small from that run, with --minutes 20
python benchmarks/sat.py DATA OUT plain     as many steps, without the knowledge stage
python benchmarks/sat.py DATA OUT scores    their Dice by name, by synonym and with sides swapped

DATA holds the folders `hippocampus`, `abdomen` and `knowledge`.
"""

import argparse
import json
from pathlib import Path

from timing import timed

import medloom

ORGANS = ["liver", "spleen", "right kidney", "left kidney", "right lung", "left lung"]
SYNONYMS = {
    "in the file of terms": {
        "gallbladder": "cholecyst",
        "inferior vena cava": "inferior caval vein",
        "colon": "large bowel",
        "aorta": "trunk of systemic arterial tree",
    },
    "in no training data": {
        "liver": "hepatic organ",
        "spleen": "splenic tissue",
        "right kidney": "right renal organ",
        "left kidney": "left renal organ",
        "right lung": "right pulmonary tissue",
        "left lung": "left pulmonary tissue",
        "stomach": "gastric organ",
        "spinal cord": "myelon",
        "anterior hippocampus": "head of the hippocampus",
        "posterior hippocampus": "body and tail of the hippocampus",
    },
}
OPPOSITES = {"left": "right", "right": "left", "anterior": "posterior", "posterior": "anterior"}


def dices(run: Path, data: Path, texts: dict[str, str]) -> dict[str, float]:
    """Returns each label's Dice for its prompt, on `val` (hippocampus) or on the training CTs."""
    dice_by_label = {}
    for folder, split in (("hippocampus", "val"), ("abdomen", "all")):
        labels = [name for name in texts if ("hippocampus" in name) == (folder == "hippocampus")]
        if labels:
            prompts = [f"{name}={texts[name]}" for name in labels]
            result = medloom.evaluate(run, data / folder, split=split, prompt=prompts)
            dice_by_label |= {name: scores["dice"] for name, scores in result.labels.items()}
    return dice_by_label


def show(title: str, dice_by_label: dict[str, float]) -> None:
    details = ", ".join(f"{name} {dice:.3f}" for name, dice in dice_by_label.items())
    print(
        f"{title}: mean {sum(dice_by_label.values()) / len(dice_by_label):.3f}; {details}",
        flush=True,
    )


def scores(data: Path, out: Path) -> None:
    print(medloom.evaluate(out / "terms", data / "knowledge"))
    for run in (out / name for name in ("sat", "plain") if (out / name / "report.html").exists()):
        print(f"\n{run.name}\n{medloom.evaluate(run, data / 'hippocampus')}")
        print(medloom.evaluate(run, data / "abdomen", split="all"))
        swapped = {
            name: name.replace(side, OPPOSITES[side])
            for name in [*ORGANS, "anterior hippocampus", "posterior hippocampus"]
            if (side := name.split()[0]) in OPPOSITES
        }
        show("prompted with the opposite side", dices(run, data, swapped))
        for title, synonyms in SYNONYMS.items():
            show(f"synonyms {title}", dices(run, data, synonyms))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("what", choices=["terms", "sat", "plain", "scores"])
    options = parser.parse_args()
    data, out, what = options.data, options.out, options.what
    if what == "scores":
        return scores(data, out)
    if what == "terms":
        arguments = ["sat-knowledge-small", "--data", data / "knowledge", "--minutes", 5]
    elif what == "sat":
        arguments = [
            "sat-small",
            "--data",
            data / "hippocampus",
            "--init",
            out / "terms",
            "--minutes",
            20,
        ]
    else:
        steps = json.loads((out / "sat/model/config.json").read_text())["steps"]
        arguments = ["sat-small", "--data", data / "hippocampus", "--steps", steps]
    print(f"{what}: {timed('train', *arguments, '--data', data / 'abdomen', '--out', out / what)}")


if __name__ == "__main__":
    main()
