"""Figures and tables as text, the same on a terminal and on a page."""

from collections.abc import Mapping, Sequence


def sides(values: Sequence[float]) -> str:
    return " × ".join(f"{value:.4g}" for value in values)


def text_table(rows: Sequence[Mapping[str, str]]) -> str:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
