"""Tables as rows of text: `None` is a class and `0012` an id."""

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
_SCAN_NAME = re.compile(r"\.(png|jpe?g|tiff?|bmp|webp|dcm|nii|nrrd|mha|mhd)\b", re.IGNORECASE)
LONGEST_CELL = 10**7
MISSING = ("na", "n/a", "#n/a", "nan", "null")
"""What R, pandas and spreadsheets write for no value. `None` may well be a class."""


class Rows(dict[int, dict[str, str]]):
    """Cells by column, for each row's number as its editor shows it."""

    def __init__(self, headings: Sequence[str]) -> None:
        self.headings = {column_key(heading): heading for heading in headings if heading}
        """Each column as it was written."""


def column_key(name: str) -> str:
    """A header without regard to letter case, or to spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def read_table(path: Path, is_header: Callable[[Sequence[str]], bool]) -> Rows | None:
    """The rows under the first one that `is_header` accepts, or None if there is no such row."""
    for numbered in _readings(path):
        lines = ((number, [_text(cell) for cell in cells]) for number, cells in numbered)
        for _, cells in lines:
            if is_header([column_key(cell) for cell in cells]):
                return _rows_under(cells, lines, path)
    return None


def heading_of_scans(path: Path) -> str | None:
    """That of a column whose cells name scans, whatever it is called."""
    found = [
        (len(cells), _text(heading))
        for numbered in _readings(path)
        for (_, above), (_, cells) in pairwise(islice(numbered, 20))
        for heading, cell in zip(above, cells, strict=False)
        if _SCAN_NAME.search(_text(cell)) and not _SCAN_NAME.search(_text(heading))
    ]
    # The right separator gives the most cells.
    return max(found, key=lambda own: own[0], default=(0, None))[1]


def _rows_under(headings: list[str], lines: Iterator[tuple[int, list[str]]], path: Path) -> Rows:
    header = [column_key(heading) for heading in headings]
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise UnusableFile(path, f"has two columns named {twice[0]}. Rename one.")
    rows = Rows(headings)
    for number, cells in lines:
        if any(cells[len(header) :]):
            raise UnusableFile(
                path, f"has more cells in row {number} than in its header. Quote that row's text."
            )
        if any(_holds_rows(cell, len(header)) for cell in cells if "\n" in cell):
            raise UnusableFile(
                path,
                f'has a " in row {number} that is not closed, and hides later rows. Remove it.',
            )
        if any(cells):
            rows[number] = dict(zip(header, cells + [""] * len(header), strict=False))
    return rows


def _holds_rows(cell: str, columns: int) -> bool:
    """Whether a cell's second line is a row of the table: it has the cells, and names a scan."""
    line = cell.split("\n", 2)[1]
    is_whole = any(line.count(separator) >= columns - 1 for separator in SEPARATORS)
    return is_whole and bool(_SCAN_NAME.search(line))


def _readings(path: Path) -> Iterator[Iterable[tuple[int, Sequence[Any]]]]:
    """Each way in which the file may hold the table: a sheet, or a separator."""
    suffix = path.suffix.lower()
    try:
        if suffix in (".xlsx", ".xlsm"):
            from openpyxl import load_workbook

            for sheet in load_workbook(path, data_only=True).worksheets:
                _fill_merged_cells(sheet)
                # Excel stores a carriage return so, and openpyxl leaves it as it is.
                cells = (
                    [_text(own).replace("_x000D_", "\r").strip() for own in row]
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
                yield enumerate(_cut_at(separator, text), start=1)
    except (BadZipFile, csv.Error, KeyError, TypeError, ValueError) as error:
        raise UnusableFile(
            path, f"is not a readable {suffix} table ({error}). Save it again."
        ) from None


def _fill_merged_cells(sheet: Any) -> None:
    """A cell that spans rows holds for each. One that spans columns is a title, and stays one."""
    for merged in [*sheet.merged_cells.ranges]:
        if merged.min_col == merged.max_col:
            value = sheet.cell(merged.min_row, merged.min_col).value
            sheet.unmerge_cells(merged.coord)
            for row, column in merged.cells:
                sheet.cell(row, column, value)


def _cut_at(separator: str, text: str) -> list[list[str]]:
    usual = csv.field_size_limit(LONGEST_CELL)
    try:
        lines = io.StringIO(text, newline="")
        return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    finally:
        csv.field_size_limit(usual)


def _text(cell: Any) -> str:
    return "" if cell is None else str(cell).strip()


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]], rounded: bool = True) -> None:
    """Probabilities are not `rounded`: confident ones would tie, which changes an AUROC."""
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
    """A spreadsheet would run it. Behind apostrophes it gets one more, so that it reads back."""
    return text.lstrip("'").startswith(("=", "+", "-", "@", "\t", "\r"))


def unquoted(cell: str) -> str:
    """A text as it was before `write_csv`."""
    return cell.removeprefix("'") if _is_formula(cell) else cell
