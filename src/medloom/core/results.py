"""The base class of command results, and text formatting for their numbers and tables."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from medloom.core.errors import UserError, did_you_mean, require_extra

if TYPE_CHECKING:
    from pandas import DataFrame

Rows = Sequence[Mapping[str, Any]]


class Result:
    """A result that a notebook displays as its report, or else as the command line prints it."""

    def to_frame(self, table: str | None = None) -> "DataFrame":
        """Returns the result's main table, or the one with this name, as a pandas DataFrame."""
        if not (tables := self._rows()):
            raise UserError("this result has no table.")
        if table and table not in tables:
            raise UserError(f"this result has no table {table}. {did_you_mean(table, tables)}")
        require_extra("pandas", "a DataFrame")
        from pandas import DataFrame

        return DataFrame(tables[table or next(iter(tables))])

    def _rows(self) -> dict[str, Rows]:
        return {}

    def _page(self) -> Path | str | None:
        """Returns an HTML page of `medloom.report`, or its file."""
        return None

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        if isinstance(page := self._page(), Path):
            page = page.read_text(encoding="utf-8") if page.is_file() else None
        parts = re.search("(<style>.*</style>).*?<body>(.*)</body>", page or "", re.DOTALL)
        return {"text/plain": str(self)} | ({"text/html": "".join(parts.groups())} if parts else {})


class Text(Result, str):
    """A result that is plain text."""


def format_size(values: Sequence[float]) -> str:
    return " × ".join(f"{value:.4g}" for value in values)


def text_table(rows: Sequence[Mapping[str, str]]) -> str:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
