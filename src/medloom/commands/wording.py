"""Figures and tables as text, the same on a terminal and on a page."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from medloom.tasks.intervals import Estimate


def with_interval(estimate: "Estimate | None", decimals: int = 3) -> str:
    if estimate is None:
        return "undefined"
    if estimate.interval is None:
        return f"{estimate.mean:.{decimals}f} (one patient)"
    low, high = estimate.interval
    return f"{estimate.mean:.{decimals}f} ({low:.{decimals}f} to {high:.{decimals}f})"


def sides(values: Sequence[float]) -> str:
    return " × ".join(f"{value:.4g}" for value in values)


def text_table(rows: Sequence[Mapping[str, str]]) -> str:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
