"""Reads and writes tables. Cells are read as text: `None` can be a class and `0012` an ID."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from medloom.io.files import UnusableFile, read_text, write_text

SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".jsonl", ".csv.gz", ".tsv.gz")
SEPARATORS = ",;\t|"
_SCAN_NAME = re.compile(r"\.(png|jpe?g|tiff?|bmp|webp|gif|dcm|nii|nrrd|mha|mhd|hdr|img)\b", re.I)
MAX_CELL_LENGTH = 10**7
MISSING = ("na", "n/a", "#n/a", "nan", "null")
"""What R, pandas and spreadsheets write for a missing value. `None` may be a real class."""


class Rows(dict[int, dict[str, str]]):
    """Maps each row's number, as an editor shows it, to the row's cells by column."""

    def __init__(self, headings: Sequence[str]) -> None:
        self.headings = {column_key(heading): heading for heading in headings if heading}
        """The original spelling of each column's heading."""


def column_key(name: str) -> str:
    """Normalises a heading's letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def read_table(path: Path, is_header: Callable[[Sequence[str]], bool]) -> Rows | None:
    """Returns the rows below the first one that `is_header` accepts, or None if it accepts none."""
    for numbered in _candidate_parses(path):
        lines = ((number, [_text(cell) for cell in cells]) for number, cells in numbered)
        for _, cells in lines:
            if is_header([column_key(cell) for cell in cells]):
                return _rows_under(cells, lines, path)
    return None


def find_scan_column(path: Path) -> str | None:
    """Returns the heading of a column whose cells are file names of scans, if there is one."""
    candidates = [
        (len(cells), _text(heading))
        for numbered in _candidate_parses(path)
        for (_, above), (_, cells) in pairwise(islice(numbered, 20))
        for heading, cell in zip(above, cells, strict=False)
        if _SCAN_NAME.search(_text(cell)) and not _SCAN_NAME.search(_text(heading))
    ]
    # The right separator gives the most cells.
    return max(candidates, key=lambda candidate: candidate[0], default=(0, None))[1]


def _rows_under(headings: list[str], lines: Iterator[tuple[int, list[str]]], path: Path) -> Rows:
    header = [column_key(heading) for heading in headings]
    if duplicates := [name for name in header if name and header.count(name) > 1]:
        raise UnusableFile(path, f"has two columns named {duplicates[0]}. Rename one.")
    rows = Rows(headings)
    for number, cells in lines:
        if any(cells[len(header) :]):
            raise UnusableFile(
                path, f"has more cells in row {number} than in its header. Quote that row's text."
            )
        if any(_contains_rows(cell, len(header)) for cell in cells if "\n" in cell):
            raise UnusableFile(
                path,
                f'has a " in row {number} that is not closed, and hides later rows. Remove it.',
            )
        if any(cells):
            rows[number] = dict(zip(header, cells + [""] * len(header), strict=False))
    return rows


def _contains_rows(cell: str, columns: int) -> bool:
    """Returns whether a cell's second line looks like a row: it has enough cells and a scan."""
    line = cell.split("\n", 2)[1]
    has_all_cells = any(line.count(separator) >= columns - 1 for separator in SEPARATORS)
    return has_all_cells and bool(_SCAN_NAME.search(line))


def _candidate_parses(path: Path) -> Iterator[Iterable[tuple[int, Sequence[Any]]]]:
    """Yields each candidate parse of the file: one for each sheet, or for each separator."""
    suffix = path.suffix.lower()
    try:
        if suffix in (".xlsx", ".xlsm"):
            from openpyxl import load_workbook

            for sheet in load_workbook(path, data_only=True).worksheets:
                _fill_merged_cells(sheet)
                # Excel escapes a carriage return like this, and openpyxl does not unescape it.
                cells = (
                    [_text(cell).replace("_x000D_", "\r").strip() for cell in row]
                    for row in sheet.values
                )
                yield enumerate(cells, start=1)
        elif suffix == ".jsonl":
            lines = enumerate(read_text(path).split("\n"), start=1)
            records = {number: dict(json.loads(line)) for number, line in lines if line.strip()}
            keys = list({key: None for record in records.values() for key in record})
            yield [
                (0, keys),
                *((n, [record.get(key) for key in keys]) for n, record in records.items()),
            ]
        else:
            text = read_text(path)
            for separator in SEPARATORS:
                yield enumerate(_parse_csv(separator, text), start=1)
    except (BadZipFile, csv.Error, KeyError, TypeError, ValueError) as error:
        raise UnusableFile(
            path, f"is not a readable {suffix} table ({error}). Save it again."
        ) from None


def _fill_merged_cells(sheet: Any) -> None:
    """Copies a merged cell to each of its rows. One that spans columns is a title, and is kept."""
    for merged in [*sheet.merged_cells.ranges]:
        if merged.min_col == merged.max_col:
            value = sheet.cell(merged.min_row, merged.min_col).value
            sheet.unmerge_cells(merged.coord)
            for row, column in merged.cells:
                sheet.cell(row, column, value)


def _parse_csv(separator: str, text: str) -> list[list[str]]:
    previous_limit = csv.field_size_limit(MAX_CELL_LENGTH)
    try:
        lines = io.StringIO(text, newline="")
        return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    finally:
        csv.field_size_limit(previous_limit)


def _text(cell: Any) -> str:
    return "" if cell is None else str(cell).strip()


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]], rounded: bool = True) -> None:
    """Probabilities must not be `rounded`: confident ones would tie, which changes the AUROC."""
    columns = list({column: None for row in rows for column in row})
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column), rounded) for column in columns] for row in rows)
    write_text(path, text.getvalue())


def _cell(value: Any, rounded: bool = True) -> Any:
    if isinstance(value, float):
        return (round(value, 6) if rounded else value) if math.isfinite(value) else ""
    return f"'{value}" if isinstance(value, str) and _is_formula(value) else value


def _is_formula(text: str) -> bool:
    """Returns whether a spreadsheet would run the text as a formula.

    Leading apostrophes are ignored, so that quoted text is quoted again and reads back unchanged.
    """
    return text.lstrip("'").startswith(("=", "+", "-", "@", "\t", "\r"))


def unquoted(cell: str) -> str:
    """Removes the apostrophe that `write_csv` puts before text that looks like a formula."""
    return cell.removeprefix("'") if _is_formula(cell) else cell
