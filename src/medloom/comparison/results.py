"""Turns the trials' outcomes into the result of `compare`: tables, a conclusion and a report."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

from medloom.comparison.candidates import SCRATCH, Candidate
from medloom.comparison.subsets import Subset
from medloom.comparison.trials import Outcome, Trials
from medloom.core.errors import counted
from medloom.core.results import Result, Rows, text_table
from medloom.io.files import write_json
from medloom.io.outputs import OutputFolder
from medloom.io.tables import write_csv
from medloom.report.page import Section, write_page
from medloom.report.plots import label_efficiency_figure
from medloom.tasks.intervals import Estimate, over_seeds

FILES = (
    *("label-efficiency.png", "label-efficiency.svg"),
    *("comparison.json", "comparison.csv", "report.html"),
)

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
    warnings: list[str] = field(default_factory=list)
    """The reasons to doubt these scores."""
    report: Path | None = field(default=None, repr=False)

    def _rows(self) -> dict[str, Rows]:
        return {"rows": [*map(_csv_row, self.rows)], "pairs": [*map(_csv_row, self.pairs)]}

    def _page(self) -> Path | None:
        return self.report

    @property
    def has_verdict(self) -> bool:
        return any(row["verdict"] != "unclear" for row in (*self.rows, *self.pairs))

    def as_dict(self) -> dict[str, Any]:
        """Returns what `--json` prints."""
        keys = ("metric", "rows", "pairs", "sentence", "warnings")
        return {key: getattr(self, key) for key in keys}

    def tables(self) -> dict[str, list[dict[str, str]]]:
        scores = [
            {
                "Model": row["model"],
                "Input": row["input_size"],
                "Encoder size": f"{row['parameters'] / 1e6:.3g} M",
                "Adaptation": row["adapt"],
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
        return {"Against training from scratch": scores} | (
            {"Against each other": pairs} if pairs else {}
        )

    def __str__(self) -> str:
        return "\n\n".join([self.about, *map(text_table, self.tables().values()), self.sentence])


def summarise(
    candidates: Sequence[Candidate],
    outcomes: Mapping[tuple[str, Subset], Sequence[Outcome]],
    trials: Trials,
    split: str,
) -> Comparison:
    subsets = sorted({subset for _, subset in outcomes})
    by_seed = {key: [*map(trials.estimate, repeats)] for key, repeats in outcomes.items()}

    def difference(model: str, baseline: str, subset: Subset) -> Row:
        if model == baseline:
            return {"gain": 0.0, "interval": (0.0, 0.0), "verdict": "unclear", "baseline": baseline}
        gain = over_seeds([*map(Estimate.minus, by_seed[model, subset], by_seed[baseline, subset])])
        cells = {"gain": gain.mean, "interval": gain.interval or gain.limits}
        return cells | {"verdict": gain.verdict(), "baseline": baseline}

    rows = []
    for subset in subsets:
        for candidate in candidates:
            repeats = outcomes[candidate.name, subset]
            score = over_seeds(by_seed[candidate.name, subset])
            rows.append(
                {"model": candidate.name, "fraction": subset.fraction}
                | {"patients": repeats[0].patients}
                | {"score": score.mean, "score_interval": score.interval or score.limits}
                | difference(candidate.name, candidate.baseline, subset)
                | {"minutes": fmean(outcome.minutes for outcome in repeats)}
                | {key: getattr(repeats[0], key) for key in ("input_size", "parameters", "adapt")}
            )
    models = [c.name for c in candidates if c.init and not c.variant_of]
    paired = [*combinations(models, 2)]
    paired += ((c.variant_of, c.name) for c in candidates if c.init and c.variant_of)
    pairs = [
        {"model": later, "fraction": subset.fraction} | difference(later, earlier, subset)
        for subset in subsets
        for earlier, later in paired
    ]
    seeds = len(next(iter(outcomes.values())))
    about = (
        f"{trials.metric.title} on {counted(len(trials.scored), 'case')} ({split}) after "
        f"{trials.describe(candidates[0])}, with 95% intervals over patients"
        + (f" and {seeds} seeds." if seeds > 1 else ".")
    )
    sentence = _sentence(rows, pairs, {subset.fraction: subset for subset in subsets})
    sizes = {row["model"]: row["input_size"] for row in rows}
    # With a number of patients, each recipe's own plan is part of what is compared.
    if len({*sizes.values()}) > 1 and not subsets[0].patients:
        each = ", ".join(f"{c.name} {sizes[c.name]}" for c in candidates if c.init)
        sentence += f" The input sizes differ, which may explain a difference: {each}."
    return Comparison(trials.metric.name, rows, pairs, sentence, about, trials.metric.title)


def _sentence(rows: Sequence[Row], pairs: Sequence[Row], subsets: Mapping[float, Subset]) -> str:
    sizes: dict[tuple[str, str, str], list[Subset]] = defaultdict(list)
    scratch = SCRATCH if any(subset.patients for subset in subsets.values()) else "random weights"
    pretrained = (row for row in rows if row["model"] != row["baseline"])
    for row in (*(row | {"baseline": scratch} for row in pretrained), *pairs):
        sizes[row["model"], row["baseline"], row["verdict"]].append(subsets[row["fraction"]])
    baselines = defaultdict(list)
    for (model, baseline, verdict), (*others, last) in sizes.items():
        amounts = ", ".join(str(subset).partition(" ")[0] for subset in others)
        baselines[f"{amounts} and {last}" if others else str(last), model, verdict].append(baseline)
    claims = defaultdict(list)
    for (amount, model, verdict), names in baselines.items():
        claims[amount].append(
            f"the data cannot tell {model} from {' or '.join(names)} (unclear)"
            if verdict == "unclear"
            else f"{model} is {verdict} than {' and '.join(names)}"
        )
    clauses = [f"with {amount}, {', and '.join(claims[amount])}" for amount in claims]
    return f"W{'; '.join(clauses)[1:]}."


def _percent(fraction: float) -> str:
    return f"{fraction * 100:.3g}%"


def _with_interval(value: float, interval: tuple[float, float], sign: str) -> str:
    if interval in ((0, 1), (-1, 1)):  # the whole range stands for no interval
        return f"{value:{sign}.3f} (no interval)"
    return f"{value:{sign}.3f} ({interval[0]:{sign}.3f} to {interval[1]:{sign}.3f})"


def _gain_cells(row: Row, heading: str) -> dict[str, str]:
    if row["model"] == row["baseline"]:
        return {heading: "", "Verdict": ""}
    return {heading: _with_interval(row["gain"], row["interval"], "+"), "Verdict": row["verdict"]}


def write_comparison(out: OutputFolder, result: Comparison) -> None:
    curves: dict[str, dict[int, tuple[float, float, float]]] = defaultdict(dict)
    legends = _legends(result.rows)
    for row in result.rows:
        curves[legends[row["model"]]][row["patients"]] = (row["score"], *row["score_interval"])
    baselines = [legends[row["model"]] for row in result.rows if row["model"] == row["baseline"]]
    plot = label_efficiency_figure(result.metric_title, curves, dashed=baselines)
    sections = [
        Section("Answer", result.sentence, figures=[plot], figure_rem=36),
        *(Section(title, result.about, table=rows) for title, rows in result.tables().items()),
    ]
    with ExitStack() as stack:
        png, svg, json, csv, page = (stack.enter_context(out.writing(name)) for name in FILES)
        png.write_bytes(plot.png)
        plot.write_svg(svg)
        write_json(json, result.as_dict())
        write_csv(csv, [_csv_row(row) for row in result.rows])
        write_page(page, "Did pre-training help?", {}, sections, result.warnings)


def _legends(rows: Sequence[Row]) -> dict[str, str]:
    """A model's size is left out if it varies, as a planned network may with the labelled cases."""
    by_model = defaultdict(set)
    for row in rows:
        by_model[row["model"]].add(
            f"{row['input_size']}, {row['parameters'] / 1e6:.3g} M parameters"
        )
    return {
        name: name if len(sizes) > 1 else f"{name}: {min(sizes)}"
        for name, sizes in by_model.items()
    }


def _csv_row(row: Row) -> Row:
    bounds = {"score_interval": ("score_low", "score_high"), "interval": ("gain_low", "gain_high")}
    return {
        name: cell
        for key, value in row.items()
        for name, cell in (
            zip(bounds[key], value, strict=True) if key in bounds else [(key, value)]
        )
    }
