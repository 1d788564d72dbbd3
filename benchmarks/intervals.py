"""How often do the 95% intervals cover the truth, and how often is a verdict false?

    python benchmarks intervals [--repeats N] [--cases scores/cases.csv]...

Every simulation is seeded. `--cases` takes the `cases.csv` of a real segmentation's evaluation,
and draws patients from it.
"""

import argparse
import csv
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from scipy.special import expit, ndtr, ndtri

from medloom.core.results import text_table
from medloom.core.seeds import generator
from medloom.data.labels import Classes
from medloom.io.volume import Array
from medloom.tasks.classification.metrics import Predictions
from medloom.tasks.intervals import Estimate, Patients, estimate, over_seeds

SIZES = (5, 7, 10, 20, 50)
Rng = np.random.Generator
Trial = Callable[[Rng, int], bool]
"""Simulates one study with that many patients or positives, and says whether an event occurred."""


def with_failures(rng: Rng, n: int) -> Array:
    failed = rng.random((n, 1)) < 0.05
    return np.where(failed, rng.uniform(0, 0.6, (n, 1)), rng.beta(18, 3, (n, 1)))


DICE: dict[str, Callable[[Rng, int], Array]] = {
    "Beta(18, 3)": lambda rng, n: rng.beta(18, 3, (n, 1)),
    "Beta(8, 1)": lambda rng, n: rng.beta(8, 1, (n, 1)),
    "Beta(2, 0.7)": lambda rng, n: rng.beta(2, 0.7, (n, 1)),
    "0.95 less an exponential": lambda rng, n: (0.95 - rng.exponential(0.07, (n, 1))).clip(0),
    "3 correlated labels": lambda rng, n: expit(
        rng.normal([2.5, 1.8, 1], 0.5, (n, 3)) + rng.normal(0, 0.6, (n, 1))
    ),
    "5% of the patients fail": with_failures,
}


def covers(result: Estimate | None, truth: float) -> bool:
    assert result and result.interval
    return result.interval[0] <= truth <= result.interval[1]


def dice_trial(draw: Callable[[Rng, int], Array]) -> Trial:
    truth = draw(generator(0, "truth"), 10**6).mean()
    return lambda rng, n: covers(estimate(draw(rng, n), range(n)), truth)


def real_dice_trial(table: Path) -> Trial:
    by_case: dict[tuple[str, str], list[float]] = defaultdict(list)
    with table.open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            by_case[row["patient"], row["case"]].append(float(row["dice"] or "nan"))
    scores, owners = np.array([*by_case.values()]), np.array([patient for patient, _ in by_case])
    patients = [np.flatnonzero(owners == patient) for patient in np.unique(owners)]

    def trial(rng: Rng, n: int) -> bool:
        drawn = [patients[index] for index in rng.integers(len(patients), size=n)]
        keys = np.repeat(range(n), [*map(len, drawn)]).tolist()
        return covers(estimate(scores[np.concatenate(drawn)], keys), np.nanmean(scores, 0).mean())

    return trial


def auroc_of(scores: Array, truth: Array, images: int = 1) -> Estimate:
    predictions = Predictions.of(Classes(("a",), True), expit(scores)[:, None], truth[:, None])
    result = predictions.auroc(Patients((np.arange(len(truth)) // images).tolist())).macro()
    assert result
    return result


def auroc_trial(
    rng: Rng, n: int, auroc: float, negatives: int = 10, spread: float = 1, images: int = 1
) -> bool:
    """The scores are binormal, with `negatives` for each positive patient."""
    truth = np.repeat([1, 0], [n * images, n * negatives * images])
    noise = 0.8 * rng.normal(size=len(truth) // images).repeat(images)
    noise += 0.6 * rng.normal(size=len(truth))
    scores = np.where(truth, ndtri(auroc) * np.hypot(1, spread) + spread * noise, noise)
    return covers(auroc_of(scores, truth, images), auroc)


def macro_auroc_trial(rng: Rng, n: int) -> bool:
    """Four findings of different prevalence, of which the rarest has `n` positives."""
    aurocs, positives = np.array([0.97, 0.7, 0.9, 0.8]), np.array([1, 2, 3, 6]) * n
    truth = rng.permuted(np.arange(20 * n)[:, None] < positives, axis=0).astype(int)
    noise = 0.6 * rng.normal(size=(len(truth), 1)) + 0.8 * rng.normal(size=truth.shape)
    probabilities = expit(noise + truth * ndtri(aurocs) * 2**0.5)
    predictions = Predictions.of(Classes(tuple("abcd"), True), probabilities, truth)
    return covers(predictions.auroc(Patients(range(len(truth)))).macro(), aurocs.mean())


def equal_segmenters(rng: Rng, n: int, count: int, seed_noise: float) -> list[Estimate]:
    difficulty = rng.normal(0, 0.6, (n, 1))
    logits = rng.normal(1.8, 0.3, (count, n, 2)) + rng.normal(0, seed_noise, (count, 1, 1))
    return [*filter(None, (estimate(expit(x + difficulty), range(n)) for x in logits))]


def equal_classifiers(rng: Rng, n: int, count: int, seed_noise: float) -> list[Estimate]:
    truth = np.repeat([1, 0], [n, 4 * n])
    noise = 0.8 * rng.normal(size=len(truth)) + 0.6 * rng.normal(size=(count, len(truth)))
    scores = noise + truth * rng.normal(1.5, seed_noise, (count, 1))
    return [auroc_of(row, truth) for row in scores]


def equal_accuracies(rng: Rng, n: int, count: int, seed_noise: float) -> list[Estimate]:
    truth, classes = np.eye(2, dtype=int)[np.arange(2 * n) % 2], Classes(("a", "b"), False)
    right = ndtr(0.6 * rng.normal(size=2 * n) + rng.normal(0.7, 0.8, (count, 2 * n)))[..., None]
    models = (Predictions.of(classes, np.where(truth, p, 1 - p), truth) for p in right)
    return [*filter(None, (model.estimates(range(2 * n))[0]["accuracy"] for model in models))]


def verdict_trial(rng: Rng, n: int, models: Callable[..., list[Estimate]], seeds: int) -> bool:
    """One seed is `evaluate --against`, whose two models are fixed. Several are `compare`."""
    results = models(rng, n, 2 * seeds, 0.2 if seeds > 1 else 0)
    gains = [a.minus(b) for a, b in zip(results[:seeds], results[seeds:], strict=True)]
    return over_seeds(gains).verdict() != "unclear"


def trials(tables: list[Path]) -> Iterator[tuple[str, Trial]]:
    for name, draw in DICE.items():
        yield f"Coverage of Dice: {name}", dice_trial(draw)
    for table in tables:
        yield f"Coverage of Dice: {table}", real_dice_trial(table)
    for auroc in (0.6, 0.8, 0.95):
        yield f"Coverage of AUROC {auroc}", partial(auroc_trial, auroc=auroc)
    variants: dict[str, dict[str, int]] = {
        "as many negatives as positives": {"negatives": 1},
        "positives twice as spread": {"spread": 2},
        "3 images a patient": {"images": 3},
    }
    for name, options in variants.items():
        yield f"Coverage of AUROC 0.85: {name}", partial(auroc_trial, auroc=0.85, **options)
    yield "Coverage of AUROC: the macro average of 4 findings", macro_auroc_trial
    models = {"Dice": equal_segmenters, "AUROC": equal_classifiers}
    for metric, pair in (models | {"accuracy": equal_accuracies}).items():
        yield f"False verdicts of --against: {metric}", partial(verdict_trial, models=pair, seeds=1)
    for metric, pair in models.items():
        for seeds in (2, 3, 5):
            name = f"False verdicts of compare: {metric}, {seeds} seeds"
            yield name, partial(verdict_trial, models=pair, seeds=seeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2000)
    parser.add_argument("--cases", type=Path, action="append", default=[])
    parser.add_argument("--only", default="", help="a part of the rows' names")
    arguments, rows = parser.parse_args(), []
    for name, trial in trials(arguments.cases):
        if arguments.only in name:
            rows.append(row := {"Patients or positives": name})
            for size in SIZES:
                rng = generator(size, "study")
                row[str(size)] = (
                    f"{np.mean([trial(rng, size) for _ in range(arguments.repeats)]):.1%}"
                )
    print(text_table(rows))


if __name__ == "__main__":
    main()
