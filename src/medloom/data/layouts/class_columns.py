"""The labels in a table: one column of names, or a 0/1 column for each finding."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from medloom.core.errors import counted, did_you_mean
from medloom.data.cases import Problem
from medloom.data.classes import UNCERTAIN
from medloom.data.labels import label_key
from medloom.data.settings import DataSettings
from medloom.io.files import UnusableFile
from medloom.io.tables import MISSING, Rows, column_key

_MARKS = {
    **dict.fromkeys(("1", "true", "yes"), 1),
    **dict.fromkeys(("0", "false", "no", ""), 0),
    **dict.fromkeys(("-1", "−1", *MISSING), UNCERTAIN),
}
_NO_FINDINGS = re.compile(r"(patient_)?(age|sex|gender|male|female)|fold|index|(.*_)?id")


@dataclass(frozen=True)
class TableClasses:
    names: tuple[str, ...]
    multi_label: bool
    class_labels: dict[int, dict[str, int]]
    """Of each labelled row."""


def read_classes(
    table: Path,
    rows: Rows,
    label: str | None,
    taken: Collection[str | None],
    settings: DataSettings,
    problems: list[Problem],
) -> TableClasses:
    """`label` is the column of names, if there is one; `taken` columns play other roles."""
    if settings.findings != "auto":
        columns = [column_key(name) for name in settings.findings]
        for name, column in zip(settings.findings, columns, strict=True):
            if column not in rows.headings:
                hint = did_you_mean(name, rows.headings.values())
                raise UnusableFile(table, f"has no column {name}. {hint}")
            if odd := _odd_cells(rows, column):
                raise UnusableFile(table, f"has {odd[0]}. Write 1, 0, or -1 for uncertain.")
    elif label:
        return _read_names(table, rows, label, problems)
    else:
        free = [key for key in rows.headings if not (key in taken or _NO_FINDINGS.fullmatch(key))]
        columns = [column for column in free if _is_finding(table, rows, column, problems)]
    return _read_findings(table, rows, columns, problems)


def _plain(cell: str) -> str:
    """A spreadsheet's 1.0 is 1."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell)


def _read_names(table: Path, rows: Rows, column: str, problems: list[Problem]) -> TableClasses:
    cells = {number: _plain(row[column]).lower() for number, row in rows.items()}
    # Beside 1 alone, -1 is the other of two classes.
    missing = {*MISSING} if {*cells.values()} <= {"-1", "1", ""} else {*MISSING, "-1"}
    if unknown := [number for number, cell in cells.items() if cell in missing]:
        message = (
            f"has the label {rows[unknown[0]][column]} in row {unknown[0]}. That and its like, in "
            f"{counted(len(unknown), 'row')}, are read as no label; rename it if it is a class."
        )
        problems.append(Problem(table, "warning", message))
    separator = "|" if column == "finding_labels" else ";"  # as in ChestX-ray14
    spellings: dict[str, str] = {}
    shared: dict[tuple[str, ...], dict[str, int]] = {}  # one for all the rows that are alike
    marks = {}
    for number, row in rows.items():
        names = [_plain(name.strip()) for name in row[column].split(separator) if name.strip()]
        if names and cells[number] not in missing:
            own = tuple(spellings.setdefault(label_key(name), name) for name in names)
            marks[number] = shared.setdefault(own, dict.fromkeys(own, 1))
    several = any(len(own) > 1 for own in marks.values())
    return TableClasses(tuple(sorted(spellings.values())), several, marks)


def holds_marks(rows: Rows, column: str) -> bool:
    return all(_plain(row[column]).lower() in _MARKS for row in rows.values())


def _odd_cells(rows: Rows, column: str) -> list[str]:
    return [
        f"{row[column]!r} in row {number} of the column {rows.headings[column]}"
        for number, row in rows.items()
        if _plain(row[column]).lower() not in _MARKS
    ]


def _is_finding(table: Path, rows: Rows, column: str, problems: list[Problem]) -> bool:
    marks = [_MARKS.get(_plain(row[column]).lower()) for row in rows.values() if row[column]]
    odd = _odd_cells(rows, column)
    if 1 in marks and 0 < len(odd) <= len(marks) / 4:
        message = (
            f"has {odd[0]}, so that whole column is left out. Write 1, 0, or -1 for uncertain."
        )
        problems.append(Problem(table, "warning", message))
    return not odd and not {0, 1}.isdisjoint(marks)


def _read_findings(
    table: Path, rows: Rows, columns: list[str], problems: list[Problem]
) -> TableClasses:
    if not columns:
        return TableClasses((), False, {})
    marks = {
        number: {
            rows.headings[column]: mark
            for column in columns
            if (mark := _MARKS[_plain(row[column]).lower()])
        }
        for number, row in rows.items()
    }
    if uncertain := sum(mark == UNCERTAIN for own in marks.values() for mark in own.values()):
        message = (
            f"has {counted(uncertain, 'cell')} of -1 or NA, read as uncertain: "
            "left out of the loss and of scores."
        )
        problems.append(Problem(table, "warning", message))
    one_hot = len(columns) > 1 and all([*own.values()] == [1] for own in marks.values())
    return TableClasses(tuple(rows.headings[column] for column in columns), not one_hot, marks)
