"""Accuracy of one `sat-small` model on the hippocampus and on three abdominal CTs.

python benchmarks/sat.py DATA OUT terms     sat-knowledge-small, with --minutes 5
python benchmarks/sat.py DATA OUT sat       sat-small from that run, with --minutes 20
python benchmarks/sat.py DATA OUT plain     as many steps, without the knowledge stage
python benchmarks/sat.py DATA OUT scores    of those runs: by name, by synonym, with sides swapped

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


def dices(run: Path, data: Path, words: dict[str, str]) -> dict[str, float]:
    """Of each label, asked for in these words: the hippocampus on val, the CTs as a fit."""
    found = {}
    for folder, split in (("hippocampus", "val"), ("abdomen", "all")):
        own = [name for name in words if ("hippocampus" in name) == (folder == "hippocampus")]
        if own:
            prompts = [f"{name}={words[name]}" for name in own]
            result = medloom.evaluate(run, data / folder, split=split, prompt=prompts)
            found |= {name: scores["dice"] for name, scores in result.labels.items()}
    return found


def show(title: str, found: dict[str, float]) -> None:
    each = ", ".join(f"{name} {dice:.3f}" for name, dice in found.items())
    print(f"{title}: mean {sum(found.values()) / len(found):.3f}; {each}", flush=True)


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
        show("with the other side's word", dices(run, data, swapped))
        for title, words in SYNONYMS.items():
            show(f"synonyms {title}", dices(run, data, words))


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
        words = ["sat-knowledge-small", "--data", data / "knowledge", "--minutes", 5]
    elif what == "sat":
        words = [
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
        words = ["sat-small", "--data", data / "hippocampus", "--steps", steps]
    print(f"{what}: {timed('train', *words, '--data', data / 'abdomen', '--out', out / what)}")


if __name__ == "__main__":
    main()
