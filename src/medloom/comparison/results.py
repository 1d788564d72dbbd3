"""Turns the trials' outcomes into the result of `compare`: tables, a conclusion and a report."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from medloom.comparison.trials import Candidate, Outcome, Probing, Trials
from medloom.core.console import warn
from medloom.core.errors import counted
from medloom.core.results import Result, text_table
from medloom.core.seeds import generator
from medloom.io.files import replacing, write_json
from medloom.io.tables import write_csv
from medloom.io.volume import Array
from medloom.report.figures import label_efficiency_figure
from medloom.report.page import Section, write_page
from medloom.tasks.bootstrap import Estimate, bootstrap, over_repeats

Row = dict[str, Any]


@dataclass(frozen=True)
class Comparison(Result):
    metric: str
    rows: list[Row]
    """For each model and fraction: its `score`, and its `gain` over its `baseline`."""
    pairs: list[Row]
    """The `gain` of each given model over each earlier one, its `baseline`."""
    sentence: str
    about: str = field(repr=False)
    """How the scores were computed."""
    metric_title: str = field(default="Score", repr=False)

    def as_dict(self) -> dict[str, Any]:
        """Returns what `--json` prints."""
        return {key: getattr(self, key) for key in ("metric", "rows", "pairs", "sentence")}

    def tables(self) -> dict[str, list[dict[str, str]]]:
        scores = [
            {
                "Model": row["model"],
                "Labels": _percent(row["fraction"]),
                "Patients": f"{row['patients']:,}",
                self.metric_title: _with_interval(row["score"], row["score_interval"], ""),
                **_gain_cells(row, "Gain over scratch"),
                "Minutes": f"{row['minutes']:.2f}",
            }
            for row in self.rows
        ]
        pairs = [
            {"Model": row["model"], "Against": row["baseline"], "Labels": _percent(row["fraction"])}
            | _gain_cells(row, "Difference")
            for row in self.pairs
        ]
        return {"Against random weights": scores} | ({"Against each other": pairs} if pairs else {})

    def __str__(self) -> str:
        return "\n\n".join([self.about, *map(text_table, self.tables().values()), self.sentence])


def summarise(
    candidates: Sequence[Candidate],
    outcomes: Mapping[tuple[str, float], Sequence[Outcome]],
    trials: Trials,
    split: str,
) -> Comparison:
    patients = [entry.case.patient_key for entry in trials.scored]
    fractions, draws, scores = sorted({fraction for _, fraction in outcomes}), {}, {}
    for key, repeats in outcomes.items():
        by_seed = [bootstrap(trials.statistic(outcome), patients) for outcome in repeats]
        draws[key], scores[key] = over_repeats(by_seed), [resamples[0] for resamples in by_seed]

    too_few, caveat = trials.caveat()
    if caveat:
        warn(caveat)
    noisy = dict(draws)
    if isinstance(trials, Probing):
        for index, candidate in enumerate(candidates):
            for fraction in fractions:
                gains = np.subtract(
                    scores[candidate.name, fraction], scores[candidate.baseline, fraction]
                )
                noisy[candidate.name, fraction] = _with_seed_noise(
                    draws[candidate.name, fraction], gains, index
                )

    def difference(model: str, baseline: str, fraction: float) -> Row:
        gain, (low, high) = _estimate(
            noisy[model, fraction] - noisy[baseline, fraction], (-1.0, 1.0)
        )
        verdict = "better" if low > 0 else "worse" if high < 0 else "unclear"
        if too_few and model != baseline:
            low, high, verdict = -1.0, 1.0, "unclear"
        return {"gain": gain, "interval": (low, high), "verdict": verdict, "baseline": baseline}

    rows = []
    for fraction in fractions:
        for candidate in candidates:
            repeats = outcomes[candidate.name, fraction]
            score, interval = _estimate(draws[candidate.name, fraction], (0.0, 1.0))
            interval = (0.0, 1.0) if too_few else interval
            rows.append(
                {"model": candidate.name, "fraction": fraction, "patients": repeats[0].patients}
                | {"score": score, "score_interval": interval}
                | difference(candidate.name, candidate.baseline, fraction)
                | {"minutes": fmean(outcome.minutes for outcome in repeats)}
            )
    pairs = [
        {"model": later, "fraction": fraction} | difference(later, earlier, fraction)
        for fraction in fractions
        for earlier, later in combinations(
            [candidate.name for candidate in candidates if candidate.init], 2
        )
    ]
    seeds = len(next(iter(outcomes.values())))
    about = (
        f"{trials.metric.title} on {counted(len(patients), 'case')} ({split}) after "
        f"{trials.describe(candidates[0])}, with 95% intervals over patients"
        + (f" and {seeds} seeds." if seeds > 1 else ".")
    )
    return Comparison(
        trials.metric.name, rows, pairs, _sentence(rows, pairs, seeds), about, trials.metric.title
    )


def _with_seed_noise(draws: Array, gains_by_seed: Array, stream: int) -> Array:
    """Adds the variance due to an encoder's own training seed, which no repeated probe can vary.

    The standard deviation of its gain over random weights, across the seeds, stands in for it.
    """
    spread = gains_by_seed.std(ddof=1) if len(gains_by_seed) > 1 else 0
    return draws + np.append(0, generator(0, "luck", stream).normal(0, spread, len(draws) - 1))


def _estimate(draws: Array, whole_range: tuple[float, float]) -> tuple[float, tuple[float, float]]:
    estimate = Estimate.of(draws)
    assert estimate is not None
    return estimate.mean, estimate.interval or whole_range


def _sentence(rows: Sequence[Row], pairs: Sequence[Row], seeds: int) -> str:
    percents: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    pretrained = (row for row in rows if row["model"] != row["baseline"])
    for row in (*(row | {"baseline": "random weights"} for row in pretrained), *pairs):
        percents[row["model"], row["baseline"], row["verdict"]].append(_percent(row["fraction"]))
    baselines = defaultdict(list)
    for (model, baseline, verdict), texts in percents.items():
        baselines[" and ".join(texts), model, verdict].append(baseline)
    claims = defaultdict(list)
    for (percent, model, verdict), names in baselines.items():
        claims[percent].append(
            f"the data cannot tell {model} from {' or '.join(names)} (unclear)"
            if verdict == "unclear"
            else f"{model} is {verdict} than {' and '.join(names)}"
        )
    clauses = [f"with {key} of the labels, {', and '.join(claims[key])}" for key in claims]
    decided = any(verdict != "unclear" for *_, verdict in percents)
    ending = ", though one seed cannot rule out luck (try --seeds 3)" * (decided and seeds == 1)
    return f"W{'; '.join(clauses)[1:]}{ending}."


def _percent(fraction: float) -> str:
    return f"{fraction * 100:g}%"


def _with_interval(value: float, interval: tuple[float, float], sign: str) -> str:
    if interval in ((0, 1), (-1, 1)):  # the whole range stands for no interval
        return f"{value:{sign}.3f} (too few patients)"
    return f"{value:{sign}.3f} ({interval[0]:{sign}.3f} to {interval[1]:{sign}.3f})"


def _gain_cells(row: Row, heading: str) -> dict[str, str]:
    if row["model"] == row["baseline"]:
        return {heading: "", "Verdict": ""}
    return {heading: _with_interval(row["gain"], row["interval"], "+"), "Verdict": row["verdict"]}


def write_comparison(folder: Path, result: Comparison) -> None:
    curves: dict[str, dict[int, tuple[float, float, float]]] = defaultdict(dict)
    for row in result.rows:
        curves[row["model"]][row["patients"]] = (row["score"], *row["score_interval"])
    baselines = [row["baseline"] for row in result.rows]
    plot = label_efficiency_figure(result.metric_title, curves, dashed=baselines)
    with replacing(folder / "label-efficiency.png") as partial:
        partial.write_bytes(plot.png)
    write_json(folder / "comparison.json", result.as_dict())
    write_csv(folder / "comparison.csv", [_csv_row(row) for row in result.rows])
    sections = [
        Section("Answer", result.sentence, figures=[plot], figure_rem=36),
        *(Section(title, result.about, table=rows) for title, rows in result.tables().items()),
    ]
    write_page(folder / "report.html", "Did pre-training help?", {}, sections)


def _csv_row(row: Row) -> Row:
    bounds = {"score_interval": ("score_low", "score_high"), "interval": ("gain_low", "gain_high")}
    return {
        name: cell
        for key, value in row.items()
        for name, cell in (
            zip(bounds[key], value, strict=True) if key in bounds else [(key, value)]
        )
    }
