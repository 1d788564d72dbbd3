"""Saves a pandas DataFrame as a table in the cache, so that it is read like any other table."""

import os
import re
from pathlib import Path
from typing import Any

from medloom.core.errors import UserError
from medloom.data.cache import cache_folder, entry_path
from medloom.data.layouts.columns import DEFAULT_HEADINGS, LABEL_NAMES
from medloom.io import names
from medloom.io.files import absolute, make_folder, write_json
from medloom.io.tables import column_key, write_csv

TABLE = "dataframe.csv"
FILE_SUFFIXES = (*names.SCANS, ".txt")


def is_frame(value: object) -> bool:
    return hasattr(value, "columns") and hasattr(value, "to_dict")


def is_saved_frame(table: Path) -> bool:
    return table.name == TABLE and table.is_relative_to(cache_folder())


def saved_as_table(frame: Any) -> Path:
    """Its paths are relative to the working folder. `attrs["labels"]` is its `labels.json`."""
    labels = {str(value): name for value, name in frame.attrs.get("labels", {}).items()}
    if len(frame) == 0 or frame.columns.has_duplicates:
        raise UserError("a DataFrame needs at least one row, and columns with distinct names.")
    frame = frame.reset_index([name for name in frame.index.names if name and name not in frame])
    frame = frame.convert_dtypes()  # pandas stores integers as floats if a cell is missing
    frame = frame.astype(object).where(frame.notna(), "")
    columns = {str(name): _with_absolute_paths(str(name), [*frame[name]]) for name in frame}
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    make_folder(folder := entry_path("tables", repr((rows, labels))))
    write_csv(folder / TABLE, rows, rounded=False)
    if labels:
        write_json(folder / "labels.json", labels)
    return folder / TABLE


def _with_absolute_paths(heading: str, cells: list[Any]) -> list[Any]:
    first, key = next(filter(None, map(str, cells)), ""), column_key(heading)
    is_for_files = key in (*DEFAULT_HEADINGS["image"], *DEFAULT_HEADINGS["mask"], LABEL_NAMES)
    # A class may have the name of a folder, so a bare name counts only in a column for files.
    may_be_folder = is_for_files or re.search(r"[/\\]", first)
    if first.lower().endswith(FILE_SUFFIXES) or (first and may_be_folder and os.path.exists(first)):  # noqa: PTH110
        return [_absolute_cell(str(cell)) for cell in cells]
    return cells


def _absolute_cell(cell: str) -> str:
    """A cell may list several masks, separated by semicolons."""
    paths = [cell] if os.path.exists(cell) else map(str.strip, cell.split(";"))  # noqa: PTH110
    return ";".join(str(absolute(path)) for path in paths if path)
