"""Measures `ace-lora-small`'s zero-shot AUROC on X-rays with reports, findings and splits.

python benchmarks chest TABLE OUT ace       the recipe, with --minutes 20
python benchmarks chest TABLE OUT plain     the same without heads, and with the published loss
python benchmarks chest TABLE OUT scores    the AUROC of those runs and of linear probes
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from timing import timed

import medloom
from medloom.io.volume import Array
from medloom.tasks.classification.metrics import Predictions
from medloom.tasks.embedding.probes import linear_probe
from medloom.tasks.intervals import Patients, with_interval
from medloom.training.cases import build_training, fit_preprocessor, select_training_cases
from medloom.training.config import configure
from medloom.training.request import Request

FINDINGS = [
    *("cardiomegaly", "opacity", "atelectasis", "pleural_effusion", "edema", "emphysema"),
    *("hypoinflation", "hyperinflation"),
]
RUNS = {
    "ace": ["--minutes", 20],
    "plain": ["--minutes", 20, "--set", "hypergraph.towers=none", "--set", "shared_findings=0"],
}


@torch.no_grad()
def scores(table: Path, out: Path) -> None:
    settings = {"data.sources": [str(table)], "data.findings": FINDINGS}
    config, base = configure(Request.read("ace-lora-small", settings))
    training = build_training(
        *fit_preprocessor(config, select_training_cases(config, base), base), base
    )
    data, network = training.data, training.first_network()[0].eval()

    probabilities: dict[str, Array] = {}
    for run in (name for name in RUNS if (out / name / "report.html").exists()):
        rows = medloom.evaluate(out / run, table, split="val", prompt=FINDINGS).per_case
        probabilities[run] = np.array(
            [[row[f"probability/{name}"] for name in FINDINGS] for row in rows]
        )

    # The probes use the frozen base model's features, which are the new projection's input.
    as_batch = partial(training.as_model(network).preprocessor.as_batch, like=network.scale)
    train, val = (
        torch.cat(
            [
                network.image_projection.by_region(
                    network.image_states(as_batch([case.preprocessed()]))
                )
                for case in cases
            ]
        )
        for cases in (data.train, data.val)
    )
    patients = [cached.checked.case.patient_key for cached in data.train]
    for name, pool in {
        "probe, mean": lambda x: x.mean(1),
        "probe, regions": lambda x: x.flatten(1),
    }.items():
        probabilities[name] = linear_probe(
            pool(train).numpy(), data.train_truth, patients, pool(val).numpy(), data.classes
        )

    patients = [cached.checked.case.patient_key for cached in data.val]
    aurocs = {
        name: Predictions.of(data.classes, values, data.val_truth).auroc(Patients(patients))
        for name, values in probabilities.items()
    }
    for name, by_finding in aurocs.items():
        mean, baseline = by_finding.macro(), aurocs["ace"].macro()
        assert mean and baseline
        difference = with_interval(mean.minus(baseline), sign="+")
        print(
            f"{name:15} {with_interval(mean)}; minus ace {difference}; {by_finding.values.round(2)}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("what", choices=[*RUNS, "scores"])
    options = parser.parse_args()
    data, out, what = options.data, options.out, options.what
    if what == "scores":
        return scores(data, out)
    cost = timed("train", "ace-lora-small", *RUNS[what], "--data", data, "--out", out / what)
    print(f"{what}: {cost}")


if __name__ == "__main__":
    main()
