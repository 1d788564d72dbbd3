"""The results that `evaluate` and `predict` return."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from medloom.core.errors import counted
from medloom.core.results import Result, text_table
from medloom.io.files import pretty_path
from medloom.io.predictions import PredictionsFile
from medloom.report.page import Section


@dataclass(frozen=True)
class Evaluation(Result):
    task: str
    split: str
    cases: int
    metrics: dict[str, float]
    """Macro averages over labels. Multi-class `accuracy` is the fraction of correct cases."""
    intervals: dict[str, tuple[float, float]]
    """95% bootstrap confidence intervals. With too few patients, each is the metric's range."""
    labels: dict[str, dict[str, float | None]]
    """Each label's metrics and `cases`; for masks also `missed` and `falsely_found` cases."""
    per_case: list[dict[str, Any]] = field(repr=False)
    """A row for each case; for masks, for each case and label."""
    table: list[dict[str, str]] = field(repr=False)
    """The means and their intervals, as they are printed."""
    label_intervals: dict[str, dict[str, tuple[float, float]]] = field(
        default_factory=dict, repr=False
    )
    """The intervals of a classifier's `labels`."""
    retrieval_table: list[dict[str, str]] = field(default_factory=list, repr=False)
    """The retrieval recalls of a model with a text encoder, as they are printed."""
    data_sets: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
    """For masks of several data sets: each one's `cases`, `metrics`, `intervals` and `labels`."""

    def as_dict(self) -> dict[str, Any]:
        """Returns what `--json` prints."""
        keys = ["task", "split", "cases", "metrics", "intervals", "labels"]
        keys += [key for key in ("label_intervals", "data_sets") if getattr(self, key)]
        return {key: getattr(self, key) for key in keys}

    def __str__(self) -> str:
        title = f"{counted(self.cases, 'case')} ({self.split}); scores with 95% intervals"
        tables = (text_table(rows) for rows in (self.table, self.retrieval_table) if rows)
        return f"{title}\n" + "\n\n".join(tables)


class Scored(NamedTuple):
    evaluation: Evaluation
    sections: Callable[[], list[Section]]
    """Builds the report's sections. Only the first process calls it, and only on request."""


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

    def __repr__(self) -> str:
        sizes = "pixels" if self.pixels else "volumes_ml"
        fields = "labels, probabilities" if self.labels else f"masks, {sizes}"
        return f"<{self.summary()}; see {fields}>"

    def __str__(self) -> str:
        if len(self.probabilities) == 1:
            [values] = self.probabilities.values()
            rows = [
                {"Label": name, "Probability": f"{value:.3f}"} for name, value in values.items()
            ]
        elif len(self.volumes_ml) == 1 and any(self.volumes_ml.values()):
            [values] = self.volumes_ml.values()
            rows = [{"Label": name, "mL": f"{value:,.1f}"} for name, value in values.items()]
        else:
            return self.summary()
        return f"{text_table(rows)}\n{self.summary()}"

    def summary(self) -> str:
        kept = f", and kept {self.kept:,} from before" if self.kept else ""
        new = len(self.labels or self.masks) - self.kept
        if self.labels:
            file = pretty_path(PredictionsFile(self.folder).path)
            return f"Wrote the labels of {counted(new, 'scan')} to {file}{kept}"
        return f"Wrote {counted(new, 'mask')} to {pretty_path(self.folder)}{kept}"
