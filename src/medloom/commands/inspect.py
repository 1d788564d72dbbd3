"""`medloom inspect`"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from medloom.core.results import Result, Rows
from medloom.data.cases import Discovered
from medloom.data.checks import check_cases, labels_of
from medloom.data.discover import discover
from medloom.data.labels import label_key
from medloom.data.settings import data_settings
from medloom.data.splits import patients_in_two_splits
from medloom.data.terms import take_terms
from medloom.data.text import read_report_files
from medloom.inspection.copies import copies_line, copy_groups, copy_warnings
from medloom.inspection.page import checked_folder, write_inspection
from medloom.inspection.summary import (
    class_counts,
    data_flags,
    next_command,
    overview,
    ranges,
    split_sizes,
    summary_text,
)
from medloom.inspection.table import checked_table_folder, table_rows
from medloom.io.files import PathLike, absolute, pretty_path
from medloom.io.tables import write_csv


@dataclass(frozen=True)
class Inspection(Result):
    cases: int
    """The number of usable cases. A case with an error appears only in `problems`."""
    items: list[dict[str, Any]] = field(repr=False)
    """Each image file's `path`, `shape`, `spacing`, `intensity` range and `center` of mass."""
    labels: dict[str, int]
    """The number of cases that contain each label."""
    splits: dict[str, int]
    """The number of cases in each split that the data defines."""
    problems: list[dict[str, str]]
    """Each has a `path`, a `severity` and a `message`."""
    summary: str = field(repr=False)
    terms: int = 0
    """The number of terms that the terminology files describe."""
    page: Path | None = field(default=None, repr=False)
    """The HTML report, if one was written."""

    def _rows(self) -> dict[str, Rows]:
        return {"items": self.items, "problems": self.problems}

    def _page(self) -> Path | None:
        return self.page

    def as_dict(self) -> dict[str, Any]:
        """Returns what `--json` prints."""
        keys = ["cases", "items", "labels", "splits", "problems"] + ["terms"] * bool(self.terms)
        return {key: getattr(self, key) for key in keys}

    def __str__(self) -> str:
        return self.summary


def inspect(
    data: PathLike | Sequence[PathLike],
    *,
    out: PathLike | None = None,
    table: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
) -> Inspection:
    """Read every scan and mask in `data`, summarise them, and report what is wrong.

    `data` is a folder, a table, a pattern or a pandas DataFrame, or a list of those.

    `out` receives an HTML report, with a contact sheet and near-duplicates side by side. `table`
    receives the cases as medloom understood them, as a CSV file to correct and give as the data.
    """
    page = None if out is None else absolute(out)
    folder = checked_folder(page) if page else None
    settings = data_settings(data, set)
    table_path = None if table is None else absolute(table)
    table_folder = table_path and checked_table_folder(table_path, settings.sources)
    statements, scan_settings = take_terms(settings)
    has_scans = scan_settings.sources or not statements
    discovered = read_report_files(discover(scan_settings)) if has_scans else Discovered()
    checked = check_cases(discovered.cases, cached=False)
    cases = checked.cases
    checked.problems[:0] = discovered.problems
    checked.problems += patients_in_two_splits([case.case for case in cases])
    classes = class_counts([case.case for case in cases])
    groups = copy_groups(cases, has_classes=bool(classes))
    checked.problems += copy_warnings(groups)
    checked.problems.sort(key=lambda problem: problem.severity)

    case_counts = Counter(
        label_key(case.labels[value]) for case in cases for value in case.stats.mask_values
    )
    names = labels_of(cases).values()
    labels = {name: case_counts[label_key(name)] for name in names} or classes
    lines = {"cases": overview(cases, labels), **(ranges(cases, settings) if cases else {})}
    if groups:
        lines["copies"] = copies_line(groups)
    command = next_command(checked, labels, statements, data_flags(settings.sources, set or {}))
    summary = summary_text(checked, lines, labels, statements, command)
    if page and folder:
        facts = {name.capitalize(): text for name, text in lines.items()}
        with folder.writing(page.name) as path:
            write_inspection(path, settings.sources, checked, groups, facts, labels, command)
        summary += f"\nPage: {pretty_path(page)}"
    if table_path and table_folder and discovered.cases:
        rows = table_rows(discovered.cases, table_path.parent, with_classes=bool(classes))
        with table_folder.writing(table_path.name) as path:
            write_csv(path, rows)
        summary += f"\nTable: {pretty_path(table_path)}"
    return Inspection(
        cases=len(cases),
        items=[
            {key: getattr(item, key) for key in item.__slots__}
            for case in cases
            for item in case.stats.items
        ],
        labels=labels,
        splits=split_sizes([case.case.split for case in cases]),
        problems=[
            {"path": str(problem.path), "severity": problem.severity, "message": str(problem)}
            for problem in checked.problems
        ],
        summary=summary,
        terms=len({statement.term for statement in statements}),
        page=page,
    )
