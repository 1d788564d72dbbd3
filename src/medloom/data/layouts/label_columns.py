"""Reads class labels and reports from a table's columns.

Classes are given by one column of class names, or by one binary column per class.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from medloom.core.errors import counted, did_you_mean
from medloom.data.cases import Problem
from medloom.data.labels import UNCERTAIN, as_number, label_key
from medloom.data.settings import DataSettings, Role
from medloom.data.text import is_blank
from medloom.io.files import UnusableFile
from medloom.io.tables import MISSING, Rows, column_key

_BINARY_VALUES = {
    **dict.fromkeys(("1", "true", "yes"), 1),
    **dict.fromkeys(("0", "false", "no", ""), 0),
    **dict.fromkeys(("-1", "−1", *MISSING), UNCERTAIN),
}
_METADATA_COLUMNS = re.compile(r"(patient_)?(age|sex|gender|male|female)|fold|index|(.*_)?id")
WHOLE_REPORT: tuple[Role, ...] = ("text",)
REPORT_SECTIONS: tuple[Role, ...] = ("findings", "impression")


@dataclass(frozen=True)
class TableClasses:
    names: tuple[str, ...]
    multi_label: bool
    class_labels: dict[int, dict[str, int]]
    """The labels of each labelled row, by row number."""


def read_classes(
    table: Path,
    rows: Rows,
    label: str | None,
    used: Collection[str | None],
    settings: DataSettings,
    problems: list[Problem],
) -> TableClasses:
    """`label` is the column of class names, if any. The `used` columns have other roles."""
    if settings.findings != "auto":
        columns = [column_key(name) for name in settings.findings]
        for name, column in zip(settings.findings, columns, strict=True):
            if column not in rows.headings:
                hint = did_you_mean(name, rows.headings.values())
                raise UnusableFile(table, f"has no column {name}. {hint}")
            if invalid := _invalid_cells(rows, column):
                raise UnusableFile(table, f"has {invalid[0]}. Write 1, 0, or -1 for uncertain.")
    elif label:
        return _read_names(table, rows, label, settings, problems)
    else:
        unused = [k for k in rows.headings if not (k in used or _METADATA_COLUMNS.fullmatch(k))]
        columns = [column for column in unused if _is_class_column(table, rows, column, problems)]
    return _read_binary_columns(table, rows, columns, problems)


def _normalised(cell: str) -> str:
    """Turns a spreadsheet's `1.0` into `1`."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell)


def _read_names(
    table: Path, rows: Rows, column: str, settings: DataSettings, problems: list[Problem]
) -> TableClasses:
    cells = {number: _normalised(row[column]).lower() for number, row in rows.items()}
    # If the only other value is 1, then -1 is the second class of a binary problem.
    is_binary = {*cells.values()} <= {"-1", "1", ""}
    # Beside other negative numbers it is a measurement. Runs of format 1 left it out even then.
    is_signed = any((as_number(cell) or 0) < 0 for cell in {*cells.values()} - {"-1"})
    is_value = is_binary or (is_signed and settings.split_version > 1)
    missing = {*MISSING} if is_value else {*MISSING, "-1"}
    if unknown := [number for number, cell in cells.items() if cell in missing]:
        message = (
            f"has the label {rows[unknown[0]][column]} in row {unknown[0]}. Such values, in "
            f"{counted(len(unknown), 'row')}, are read as unlabelled. Rename it if it is a class."
        )
        problems.append(Problem(table, "warning", message))
    spellings: dict[str, str] = {}
    shared: dict[tuple[str, ...], dict[str, int]] = {}  # rows with equal labels share one dict
    labels = {}
    for number, row in rows.items():
        parts = map(str.strip, re.split(r"[;|]", row[column]))
        names = [_normalised(name) for name in parts if name]
        if names and cells[number] not in missing:
            classes = tuple(spellings.setdefault(label_key(name), name) for name in names)
            labels[number] = shared.setdefault(classes, dict.fromkeys(classes, 1))
    multi_label = any(len(classes) > 1 for classes in labels.values())
    return TableClasses(tuple(sorted(spellings.values())), multi_label, labels)


def _invalid_cells(rows: Rows, column: str) -> list[str]:
    return [
        f"{row[column]!r} in row {number} of the column {rows.headings[column]}"
        for number, row in rows.items()
        if _normalised(row[column]).lower() not in _BINARY_VALUES
    ]


def _is_class_column(table: Path, rows: Rows, column: str, problems: list[Problem]) -> bool:
    values = [
        _BINARY_VALUES.get(_normalised(row[column]).lower()) for row in rows.values() if row[column]
    ]
    invalid = _invalid_cells(rows, column)
    if 1 in values and 0 < len(invalid) <= len(values) / 4:
        message = (
            f"has {invalid[0]}, so that whole column is left out. Write 1, 0, or -1 for uncertain."
        )
        problems.append(Problem(table, "warning", message))
    return not invalid and not {0, 1}.isdisjoint(values)


def _read_binary_columns(
    table: Path, rows: Rows, columns: list[str], problems: list[Problem]
) -> TableClasses:
    if not columns:
        return TableClasses((), False, {})
    labels = {
        number: {
            rows.headings[column]: value
            for column in columns
            if (value := _BINARY_VALUES[_normalised(row[column]).lower()])
        }
        for number, row in rows.items()
    }
    if uncertain := sum([*row.values()].count(UNCERTAIN) for row in labels.values()):
        message = (
            f"has {counted(uncertain, 'cell')} of -1 or NA, read as uncertain: "
            "left out of the loss and the metrics."
        )
        problems.append(Problem(table, "warning", message))
    one_hot = len(columns) > 1 and all([*row.values()] == [1] for row in labels.values())
    return TableClasses(tuple(rows.headings[column] for column in columns), not one_hot, labels)


@dataclass(frozen=True)
class ReportColumns:
    """The columns that hold reports, either as whole texts or as findings and impression."""

    groups: tuple[tuple[str, ...], ...]
    """Each group of columns holds a report. A row's first non-empty group is used."""

    @classmethod
    def find(
        cls, rows: Rows, column_of: Mapping[Role, str | None], settings: DataSettings
    ) -> "ReportColumns":
        def holds_reports(role: Role, column: str) -> bool:
            if role in settings.columns:
                return True
            # Under such a heading, 0 and 1 are labels, and single words are a status or an id.
            if role in WHOLE_REPORT:
                return any(re.search(r"[\s.]|\w{20}", row[column]) for row in rows.values())
            return bool(_invalid_cells(rows, column))

        def columns(roles: tuple[Role, ...]) -> tuple[str, ...]:
            present = ((role, column_of[role]) for role in roles)
            return tuple(name for role, name in present if name and holds_reports(role, name))

        kinds = WHOLE_REPORT, REPORT_SECTIONS
        configured = [roles for roles in kinds if settings.columns.keys() & roles]
        return cls(tuple(map(columns, configured or kinds)))

    @property
    def columns(self) -> set[str]:
        return {column for group in self.groups for column in group}

    def report(self, row: Mapping[str, str]) -> str | None:
        for group in self.groups:
            if cells := [row[column] for column in group if not is_blank(row[column])]:
                return " ".join(cells)
        return None
