"""From the trials' outcomes to the result of `compare`: rows, pairs, a sentence and a page."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from medloom.comparison.adaptation import Probing
from medloom.comparison.trials import Candidate, Outcome, Trials
from medloom.core.console import warn
from medloom.core.errors import counted
from medloom.core.results import Result, text_table
from medloom.core.seeds import generator
from medloom.io.files import replacing, write_json
from medloom.io.tables import write_csv
from medloom.io.volume import Array
from medloom.report.label_figures import label_efficiency_figure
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
        """What `--json` prints."""
        return {key: getattr(self, key) for key in ("metric", "rows", "pairs", "sentence")}

    def tables(self) -> dict[str, list[dict[str, str]]]:
        scores = [
            {
                "Model": row["model"],
                "Labels": _percent(row["fraction"]),
                "Patients": f"{row['patients']:,}",
                self.metric_title: _spelt(row["score"], row["score_interval"], ""),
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
    patients = [own.case.patient_key for own in trials.scored]
    shares, draws, scores = sorted({share for _, share in outcomes}), {}, {}
    for key, repeats in outcomes.items():
        by_seed = [bootstrap(trials.statistic(one), patients) for one in repeats]
        draws[key], scores[key] = over_repeats(by_seed), [one[0] for one in by_seed]

    too_few, caveat = trials.caveat()
    if caveat:
        warn(caveat)
    lucky = dict(draws)
    if isinstance(trials, Probing):
        for number, own in enumerate(candidates):
            for share in shares:
                gains = np.subtract(scores[own.name, share], scores[own.baseline, share])
                lucky[own.name, share] = _with_luck(draws[own.name, share], gains, number)

    def difference(model: str, baseline: str, share: float) -> Row:
        gain, (low, high) = _estimate(lucky[model, share] - lucky[baseline, share], (-1.0, 1.0))
        verdict = "better" if low > 0 else "worse" if high < 0 else "unclear"
        if too_few and model != baseline:
            low, high, verdict = -1.0, 1.0, "unclear"
        return {"gain": gain, "interval": (low, high), "verdict": verdict, "baseline": baseline}

    rows = []
    for share in shares:
        for own in candidates:
            repeats = outcomes[own.name, share]
            score, interval = _estimate(draws[own.name, share], (0.0, 1.0))
            interval = (0.0, 1.0) if too_few else interval
            rows.append(
                {"model": own.name, "fraction": share, "patients": repeats[0].patients}
                | {"score": score, "score_interval": interval}
                | difference(own.name, own.baseline, share)
                | {"minutes": fmean(one.minutes for one in repeats)}
            )
    pairs = [
        {"model": later, "fraction": share} | difference(later, earlier, share)
        for share in shares
        for earlier, later in combinations([own.name for own in candidates if own.init], 2)
    ]
    seeds = len(next(iter(outcomes.values())))
    about = (
        f"{trials.metric.title} on {counted(len(patients), 'case')} ({split}) after "
        f"{trials.how(candidates[0])}, with 95% intervals over patients"
        + (f" and {seeds} seeds." if seeds > 1 else ".")
    )
    return Comparison(
        trials.metric.name, rows, pairs, _sentence(rows, pairs, seeds), about, trials.metric.title
    )


def _with_luck(draws: Array, gains_by_seed: Array, stream: int) -> Array:
    """A given encoder is one draw of its own seed, which no repeat of a probe can vary.

    How far the seeds move its gain over random weights stands in for that luck.
    """
    spread = gains_by_seed.std(ddof=1) if len(gains_by_seed) > 1 else 0
    return draws + np.append(0, generator(0, "luck", stream).normal(0, spread, len(draws) - 1))


def _estimate(draws: Array, whole_range: tuple[float, float]) -> tuple[float, tuple[float, float]]:
    estimate = Estimate.of(draws)
    assert estimate is not None
    return estimate.mean, estimate.interval or whole_range


def _sentence(rows: Sequence[Row], pairs: Sequence[Row], seeds: int) -> str:
    shares: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for row in rows:
        if row["model"] != row["baseline"]:
            shares[row["model"], "random weights", row["verdict"]].append(_percent(row["fraction"]))
    for row in pairs:
        shares[row["model"], row["baseline"], row["verdict"]].append(_percent(row["fraction"]))
    others = defaultdict(list)
    for (model, other, verdict), own in shares.items():
        others[" and ".join(own), model, verdict].append(other)
    findings = defaultdict(list)
    for (when, model, verdict), own in others.items():
        other = (" or " if verdict == "unclear" else " and ").join(own)
        findings[when].append(
            f"the data cannot tell {model} from {other} (unclear)"
            if verdict == "unclear"
            else f"{model} is {verdict} than {other}"
        )
    clauses = [f"with {own} of the labels, {', and '.join(said)}" for own, said in findings.items()]
    decided = any(verdict != "unclear" for *_, verdict in shares)
    ending = (
        ", though one seed cannot rule out luck (try --seeds 3)" if decided and seeds == 1 else ""
    )
    return f"W{'; '.join(clauses)[1:]}{ending}."


def _percent(share: float) -> str:
    return f"{share * 100:g}%"


def _spelt(value: float, interval: tuple[float, float], sign: str) -> str:
    if interval in ((0, 1), (-1, 1)):  # the whole range stands for no interval
        return f"{value:{sign}.3f} (too few patients)"
    return f"{value:{sign}.3f} ({interval[0]:{sign}.3f} to {interval[1]:{sign}.3f})"


def _gain_cells(row: Row, heading: str) -> dict[str, str]:
    if row["model"] == row["baseline"]:
        return {heading: "", "Verdict": ""}
    return {heading: _spelt(row["gain"], row["interval"], "+"), "Verdict": row["verdict"]}


def write_comparison(folder: Path, result: Comparison) -> None:
    curves: dict[str, dict[int, tuple[float, float, float]]] = defaultdict(dict)
    for row in result.rows:
        curves[row["model"]][row["patients"]] = (row["score"], *row["score_interval"])
    baselines = [row["baseline"] for row in result.rows]
    plot = label_efficiency_figure(result.metric_title, curves, dashed=baselines)
    with replacing(folder / "label-efficiency.png") as partial:
        partial.write_bytes(plot.png)
    write_json(folder / "comparison.json", result.as_dict())
    write_csv(folder / "comparison.csv", [_flat(row) for row in result.rows])
    sections = [
        Section("Answer", result.sentence, figures=[plot], figure_rem=36),
        *(Section(title, result.about, table=rows) for title, rows in result.tables().items()),
    ]
    write_page(folder / "report.html", "Did pre-training help?", {}, sections)


def _flat(row: Row) -> Row:
    ends = {"score_interval": ("score_low", "score_high"), "interval": ("gain_low", "gain_high")}
    return {
        name: own
        for key, value in row.items()
        for name, own in (zip(ends[key], value, strict=True) if key in ends else [(key, value)])
    }
