"""The base class of command results, and text formatting for their numbers and tables."""

from collections.abc import Mapping, Sequence


class Result:
    """A result that a notebook displays in the same way as the command line prints it."""

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/plain": str(self)}


class Text(Result, str):
    pass


def format_size(values: Sequence[float]) -> str:
    return " × ".join(f"{value:.4g}" for value in values)


def text_table(rows: Sequence[Mapping[str, str]]) -> str:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
