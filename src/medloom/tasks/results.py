"""The results that `evaluate` and `predict` return."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from medloom.core.console import warn_about_scores
from medloom.core.errors import counted
from medloom.core.results import Result, Rows, text_table
from medloom.data.cases import Case
from medloom.io.files import pretty_path
from medloom.io.predictions import PredictionsFile
from medloom.report.page import Section, render_page
from medloom.tasks import review
from medloom.tasks.intervals import (
    MIN_PATIENTS,
    Metrics,
    WholeRange,
    intervals_of,
    means_of,
    with_interval,
)

TITLES = {
    "auroc": "AUROC",
    "ppv": "PPV",
    "npv": "NPV",
    "f1": "F1",
    "brier": "Brier score",
    "ece": "ECE",
    "nsd": "Surface Dice",
    "iou": "IoU",
    "hd95": "HD95 counting misses",
    "hd95_detected": "HD95 where detected",
    "lesion_f1": "Lesion F1",
    "mae": "MAE",
    "rmse": "RMSE",
    "r2": "R²",
    "kappa": "Quadratic-weighted kappa",
}
LOWER_IS_BETTER = (
    *("brier", "ece", "mae", "rmse"),
    *("hd95", "hd95_detected", "false_positives_per_scan"),
)


def warn_of_few_patients(cases: Sequence[Case]) -> None:
    if len({case.patient_key for case in cases}) < MIN_PATIENTS:
        warn_about_scores(
            f"fewer than {MIN_PATIENTS} patients are scored, too few for a confidence interval."
        )


def title_of(metric: str) -> str:
    return TITLES.get(metric) or metric.replace("_", " ").capitalize()


def cells_of(metrics: Metrics, names: Iterable[str]) -> dict[str, str]:
    """Returns a table's cells for those of `names` that were computed."""
    return {title_of(name): with_interval(metrics[name]) for name in names if name in metrics}


def summary_of(cases: int, metrics: Metrics) -> dict[str, Any]:
    return {"cases": cases, "metrics": means_of(metrics), "intervals": intervals_of(metrics)}


@dataclass(frozen=True)
class Evaluation(Result):
    task: str
    split: str
    cases: int
    metrics: dict[str, float]
    """Macro averages over labels. Multi-class `accuracy` is the fraction of correct cases."""
    intervals: dict[str, tuple[float, float]]
    """95% confidence intervals. Where none can be estimated, the metric's whole range."""
    labels: dict[str, dict[str, float | None]]
    """Each label's metrics and `cases`; for masks also `missed` and `falsely_found` cases."""
    per_case: list[dict[str, Any]] = field(repr=False)
    """A row for each case; for masks, for each case and label."""
    table: list[dict[str, str]] = field(repr=False)
    """The means and their intervals, as they are printed."""
    label_intervals: dict[str, dict[str, tuple[float, float]]] = field(
        default_factory=dict, repr=False
    )
    """The intervals of `labels`."""
    retrieval_table: list[dict[str, str]] = field(default_factory=list, repr=False)
    """The retrieval recalls of a model with a text encoder, as they are printed."""
    data_sets: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
    """For masks of several data sets: each one's `cases`, `metrics`, `intervals` and `labels`."""
    per_patient: dict[str, Any] = field(default_factory=dict, repr=False)
    """If a patient has several images to classify: the metrics of the patients."""
    cross_fitted: dict[str, Any] = field(default_factory=dict, repr=False)
    """If the model was calibrated on these cases: the metrics without that advantage."""
    groups: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict, repr=False)
    """The `cases`, `metrics` and `intervals` of each subgroup, by column and then by value."""
    against: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
    """Each metric's paired `difference` from another model, with its `interval` and `verdict`."""
    label_groups: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
    """The same as `groups`, for each label."""
    label_against: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
    """The same as `against`, for each label."""
    warnings: list[str] = field(default_factory=list)
    """The reasons to doubt these scores."""
    details: list[Section] = field(default_factory=list, repr=False)
    """Further tables, which only a report shows."""
    comparisons: list[Section] = field(default_factory=list, repr=False)
    """The tables of `groups` and `against`, which are also printed."""
    _report: Sequence[Section] = field(default=(), repr=False, compare=False)

    @property
    def facts(self) -> dict[str, str]:
        return {"Split": self.split, "Cases": f"{self.cases:,}"}

    def _rows(self) -> dict[str, Rows]:
        return {"metrics": [*metric_rows(self)], "cases": self.per_case}

    def _page(self) -> str:
        tables = {"Scores": self.table, "Retrieval": self.retrieval_table}
        scores = [Section(title, table=rows) for title, rows in tables.items() if rows]
        sections = self._report or [*scores, *self.comparisons]
        return render_page("Evaluation", self.facts, sections, self.warnings)

    def with_comparison(self, overall: Section, by_label: Section) -> "Evaluation":
        """Adds tables. With two labels, `by_label` is printed too, as their average says little."""
        printed, details = [*self.comparisons, overall], [*self.details]
        if by_label.table and len(self.labels) > 1:
            (printed if len(self.labels) == 2 else details).append(by_label)
        return replace(self, comparisons=printed, details=details)

    def as_dict(self) -> dict[str, Any]:
        """Returns what `--json` prints."""
        keys = ["task", "split", "cases", "metrics", "intervals", "labels"]
        optional: tuple[str, ...] = ("label_intervals", "data_sets", "per_patient", "cross_fitted")
        optional += ("label_groups", "label_against")
        keys += [*(key for key in optional if getattr(self, key)), "groups", "against", "warnings"]
        return {key: getattr(self, key) for key in keys}

    def __str__(self) -> str:
        title = f"{counted(self.cases, 'case')} ({self.split}); scores with 95% intervals"
        tables = [text_table(rows) for rows in (self.table, self.retrieval_table) if rows]
        tables += (f"{section.title}\n{text_table(section.table)}" for section in self.comparisons)
        return f"{title}\n" + "\n\n".join(tables)


def metric_rows(result: Evaluation) -> Iterator[dict[str, Any]]:
    """Yields every number of the result, in a row of its own."""

    def rows(scope: str, name: str, part: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        for metric, value in part.get("metrics", {}).items():
            bounds = part["intervals"].get(metric)
            low, high = bounds if bounds and not isinstance(bounds, WholeRange) else (None, None)
            row = {"scope": scope, "name": name, "metric": metric}
            yield row | {"value": value, "low": low, "high": high}

    yield from rows("overall", "", result.as_dict())
    for label, metrics in result.labels.items():
        intervals = result.label_intervals.get(label, {})
        yield from rows("label", label, {"metrics": metrics, "intervals": intervals})
    for name, part in result.data_sets.items():
        yield from rows("data set", name, part)
    yield from rows("per patient", "", result.per_patient)
    for label, part in result.per_patient.get("labels", {}).items():
        yield from rows("per patient", label, part)
    yield from rows("cross-fitted", "", result.cross_fitted)
    by_label = {f" for {label}": columns for label, columns in result.label_groups.items()}
    for of_label, columns in ({"": result.groups} | by_label).items():
        for column, groups in columns.items():
            for value, part in groups.items():
                yield from rows(f"by {column}{of_label}", value, part)
    for label, differences in [("", result.against), *result.label_against.items()]:
        for metric, entry in differences.items():
            part = {
                "metrics": {metric: entry["difference"]},
                "intervals": {metric: entry["interval"]},
            }
            yield from rows("difference", label, part)


class Measured(NamedTuple):
    overall: Metrics
    by_label: dict[str, Metrics]


Measure = Callable[[Sequence[int], Collection[str]], Measured]
"""Returns the metrics of the cases in some rows, for the labels with some `label_key`s."""


class Scored(NamedTuple):
    evaluation: Evaluation
    tables: list[Section]
    figures: Callable[[], list[Section]] = list
    """Builds the rest of the report. Only the first process calls it, and only on request."""
    measure: Measure = lambda rows, labels: Measured({}, {})


def _with_label_columns(row: dict[str, Any], by_label: Mapping[str, float]) -> dict[str, Any]:
    """A label may have the name of another column, such as `mask`."""
    return row | {f"{name} (class)" if name in row else name: n for name, n in by_label.items()}


@dataclass(frozen=True)
class PredictResult(Result):
    folder: Path
    masks: dict[str, Path]
    """The path of each case's label map."""
    volumes_ml: dict[str, dict[str, float]]
    """Predicted volumes in mL, by case and then by label."""
    labels: dict[str, str] = field(default_factory=dict, repr=False)
    """A classifier's label for each file; several are joined with `;`."""
    probabilities: dict[str, dict[str, float]] = field(default_factory=dict, repr=False)
    """Predicted probabilities, by file and then by class."""
    pixels: dict[str, dict[str, float]] = field(default_factory=dict, repr=False)
    """Predicted areas in pixels, which 2D images have instead of `volumes_ml`."""
    kept: int = 0
    """How many of the scans an earlier call had already predicted."""
    values: dict[str, float] = field(default_factory=dict, repr=False)
    """A regression model's value for each file."""

    def _rows(self) -> dict[str, Rows]:
        sizes, rows = self.pixels or self.volumes_ml, list[dict[str, Any]]()
        for case, mask in self.masks.items():
            rows.append(_with_label_columns({"case": case, "mask": mask}, sizes.get(case, {})))
        for image, label in self.labels.items():
            row = {"image": image, "label": label}
            rows.append(_with_label_columns(row, self.probabilities[image]))
        rows += ({"image": image, "value": value} for image, value in self.values.items())
        return {"predictions": rows}

    def _page(self) -> Path:
        return self.folder / review.PAGE

    def __repr__(self) -> str:
        sizes = "pixels" if self.pixels else "volumes_ml"
        fields = "labels, probabilities" if self.labels else f"masks, {sizes}"
        return f"<{self.summary()}; see {'values' if self.values else fields}>"

    def __str__(self) -> str:
        if len(self.probabilities) == 1:
            [values] = self.probabilities.values()
            rows = [
                {"Label": name, "Probability": f"{value:.3f}"} for name, value in values.items()
            ]
        elif len(self.values) == 1:
            rows = [{"Value": f"{value:.6g}"} for value in self.values.values()]
        elif len(self.volumes_ml) == 1 and any(self.volumes_ml.values()):
            [values] = self.volumes_ml.values()
            rows = [{"Label": name, "mL": f"{value:,.1f}"} for name, value in values.items()]
        else:
            return self.summary()
        return f"{text_table(rows)}\n{self.summary()}"

    def summary(self) -> str:
        kept = f", and kept {self.kept:,} from before" if self.kept else ""
        new = len(self.labels or self.values or self.masks) - self.kept
        if self.labels or self.values:
            file = pretty_path(PredictionsFile(self.folder).path)
            what = "values" if self.values else "labels"
            return f"Wrote the {what} of {counted(new, 'scan')} to {file}{kept}"
        return f"Wrote {counted(new, 'mask')} to {pretty_path(self.folder)}{kept}"
