"""The files of `evaluate --out`: the report, and its cases, tables and figures for a paper."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from medloom.data.cases import Case
from medloom.io.files import UnusableFile
from medloom.io.outputs import OutputFolder
from medloom.io.run_folder import RunFolder
from medloom.io.tables import column_key, write_csv
from medloom.report.page import Section, write_page
from medloom.tasks.results import Evaluation, metric_rows

PREFIX = "evaluation-"
MAX_NAME_LENGTH = 60


def checked_output(folder: Path, inputs: Sequence[str]) -> OutputFolder:
    if RunFolder(folder).config.exists():
        raise UnusableFile(
            folder, "is a run folder, with a report of its own. Choose another --out."
        )
    out = OutputFolder(folder, "evaluation", inputs=inputs)
    # Which tables and figures there will be is not known yet, so every such name must be free.
    extras = (path.name for end in ("csv", "svg") for path in folder.glob(f"{PREFIX}*.{end}"))
    out.check(["report.html", "cases.csv", *extras])
    return out


def write_evaluation(
    out: OutputFolder, title: str, result: Evaluation, sections: Sequence[Section]
) -> None:
    with out.writing("report.html") as path:
        write_page(path, title, result.facts, sections, result.warnings)
    with out.writing("cases.csv") as path:
        write_csv(path, result.per_case, rounded=False)
    with out.writing(f"{PREFIX}metrics.csv") as path:
        write_csv(path, [*metric_rows(result)], rounded=False)
    tables = {section.title: section.table for section in sections if not section.folded}
    tables["Warnings"] = [{"Warning": warning} for warning in result.warnings]
    for name, rows in zip(_file_stems([*tables]), tables.values(), strict=True):
        if rows:
            with out.writing(f"{name}.csv") as path:
                write_csv(path, [{key: _as_number(row[key]) for key in row} for row in rows])
    figures = [figure for section in sections for figure in section.figures if figure.drawing]
    for name, figure in zip(_file_stems([f.title for f in figures]), figures, strict=True):
        with out.writing(f"{name}.svg") as path:
            figure.write_svg(path)
    out.remove_stale()


def _as_number(cell: str) -> str | float:
    """As text, a number with a sign would be quoted like a formula."""
    is_signed = isinstance(cell, str) and re.fullmatch(r"[+-][\d,]+\.\d+", cell)
    return float(cell.replace(",", "")) if is_signed else cell


def _file_stems(titles: Sequence[str]) -> list[str]:
    """A title ends at its first comma, after which a case's figure gives its score and name."""
    words = (re.findall("[a-z0-9]+", title.split(",")[0].lower()) for title in titles)
    stems = [PREFIX + "-".join(parts)[:MAX_NAME_LENGTH] for parts in words]
    return [stem + f"_{n + 1}" * (stems.count(stem) > 1) for n, stem in enumerate(stems)]


def with_columns(rows: Sequence[dict[str, Any]], cases: Sequence[Case]) -> list[dict[str, Any]]:
    """Adds the cells of the user's table. A heading that is taken gets the prefix `data/`."""
    columns = {case.name: case.columns or {} for case in cases}
    taken = {column_key(heading) for heading in {key for row in rows for key in row}}
    headings = {
        heading: f"data/{heading}" if column_key(heading) in taken else heading
        for heading in {heading for cells in columns.values() for heading in cells}
        if column_key(heading) != "patient"
    }
    return [
        row | {headings[key]: cell for key, cell in columns[row["case"]].items() if key in headings}
        for row in rows
    ]
