"""The result of `evaluate`."""

from dataclasses import dataclass, field
from typing import Any

from medloom.core.errors import counted
from medloom.core.results import Result, text_table


@dataclass(frozen=True)
class Evaluation(Result):
    task: str
    split: str
    cases: int
    metrics: dict[str, float]
    """Means over labels. For rival classes, `accuracy` is the share of cases that are right."""
    intervals: dict[str, tuple[float, float]]
    """95%, from a bootstrap over patients. With too few, the metric's whole range."""
    labels: dict[str, dict[str, float | None]]
    """Each label's metrics, and its `cases`; for masks also those `missed` and `falsely_found`."""
    per_case: list[dict[str, Any]] = field(repr=False)
    """A row for each case; for masks, for each case and label."""
    table: list[dict[str, str]] = field(repr=False)
    """The means and their intervals, as they are printed."""
    label_intervals: dict[str, dict[str, tuple[float, float]]] = field(
        default_factory=dict, repr=False
    )
    """The intervals of a classifier's `labels`."""
    retrieval_table: list[dict[str, str]] = field(default_factory=list, repr=False)
    """The recalls of a model that reads text, as they are printed."""
    data_sets: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
    """For masks of several data sets: each one's `cases`, `metrics`, `intervals` and `labels`."""

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        keys = ["task", "split", "cases", "metrics", "intervals", "labels"]
        keys += [key for key in ("label_intervals", "data_sets") if getattr(self, key)]
        return {key: getattr(self, key) for key in keys}

    def __str__(self) -> str:
        title = f"{counted(self.cases, 'case')} ({self.split}); scores with 95% intervals"
        tables = (text_table(own) for own in (self.table, self.retrieval_table) if own)
        return f"{title}\n" + "\n\n".join(tables)
