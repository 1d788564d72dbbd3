"""Finds a table's header and the role of each column, and warns about unused columns."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from statistics import fmean

from medloom.core.errors import counted, did_you_mean
from medloom.data.cases import Problem
from medloom.data.layouts.label_columns import REPORT_SECTIONS, WHOLE_REPORT, ReportColumns
from medloom.data.layouts.paths import entries_in, path_in
from medloom.data.settings import DataSettings, Role
from medloom.data.splits import split_name
from medloom.io import names, tables
from medloom.io.file_manifest import FileManifest, Status
from medloom.io.files import UnusableFile
from medloom.io.predictions import holds_probabilities

MIN_REPORT_WORDS = 6
MAX_LIKELY_CLASSES = 30
LABEL_NAMES, DIMENSIONS = "label_names", "dimensions"
"""The columns for the file that names a mask's values, and for whether a DICOM file is a volume."""

_ID_NAMES = re.compile(r"(?!class|label|image)(.*_)?(id|uid|no|nr|number|code)|case|study|person")
_IDS = ("image_id", "image_name", "image_index", "isic_id")
"""These columns identify the image only if no column holds its path."""
DEFAULT_HEADINGS: dict[Role, tuple[str, ...]] = {
    "image": (
        *("image", "image_path", "image_file", "img", "scan", "path", "file", "filename"),
        *("file_name", "file_path", "filepath", *_IDS),
    ),
    "mask": ("mask", "mask_path", "mask_file", "label_path", "segmentation", "seg"),
    "label": (
        *("label", "dx", "diagnosis", "class", "class_name", "category", "target", "labels"),
        "finding_labels",
    ),
    "text": ("text", "report", "report_text", "radiology_report", "caption", "report_path"),
    "findings": ("findings", "report_findings", "section_findings"),
    "impression": (
        *("impression", "impressions", "report_impression", "section_impression"),
        "conclusion",
    ),
    "patient": (
        *("patient", "patient_id", "patientid", "subject", "subject_id", "participant_id"),
        *("lesion_id", "mrn", "patient_no", "patient_number", "patient_name", "pid", "pt_id"),
    ),
    "split": ("split", "subset", "partition"),
    "modality": ("modality",),
    "case": ("case", "case_id"),
}


def _names(role: Role, settings: DataSettings) -> tuple[str, ...]:
    configured = settings.columns.get(role)
    if configured:
        return (tables.column_key(configured),)
    # A patient may have several lesions. Runs of format 1 were split with the order above.
    last = "lesion_id" if settings.split_version > 1 else None
    return tuple(sorted(DEFAULT_HEADINGS[role], key=lambda heading: heading == last))


class Columns:
    """Maps each role to a column of the table."""

    def __init__(self, table: Path, rows: tables.Rows, settings: DataSettings) -> None:
        first = next(iter(rows.values()))
        self.of = {
            role: next((name for name in _names(role, settings) if name in first), None)
            for role in DEFAULT_HEADINGS
        }
        for role, name in settings.columns.items():
            if self.of[role] is None:
                raise UnusableFile(table, f"has no column {name}. {did_you_mean(name, first)}")

        # ISIC 2020's task is `target`, and its `diagnosis` is mostly unknown.
        is_isic_2020 = {"benign_malignant", "target"} <= first.keys()
        if is_isic_2020 and "label" not in settings.columns and settings.split_version > 1:
            self.of["label"] = "target"

        def holds_splits(column: str) -> bool:
            cells = {row[column] for row in rows.values()} - {""}
            return len(cells) > 1 and all(map(split_name, cells))

        self.of["split"] = self.of["split"] or next(filter(holds_splits, rows.headings), None)

        def holds_files(column: str, may_be_bare: bool = True) -> bool:
            cells = [row[column] for row in rows.values() if row[column]]
            folders = [cell for cell in cells[:1] if may_be_bare or re.search(r"[/\\]", cell)]
            return any(cell.lower().endswith(names.SCANS) for cell in cells) or any(
                os.path.isdir(path_in(table.parent, cell))  # noqa: PTH112
                for cell in folders
            )

        # A class may well have the name of a folder beside the table.
        if (label := self.of["label"]) and holds_files(label, may_be_bare=False):
            self.of["label"], self.of["mask"] = None, self.of["mask"] or label
        self.reports = ReportColumns.find(rows, self.of, settings)
        self.of |= dict.fromkeys((*WHOLE_REPORT, *REPORT_SECTIONS))
        if self.of["label"] in self.reports.columns:
            self.of["label"] = None
        channels = [name for name in first if name.startswith("image_") and holds_files(name)]
        image, channels = self.of["image"], [name for name in channels if name not in _IDS]
        prefer_channels = channels and image in _IDS and "image" not in settings.columns
        self.images = [image] if image and not prefer_channels else channels
        self.structures = {
            name: rows.headings[name][len("mask_") :].strip()
            for name in first
            if name.startswith("mask_") and not self.of["mask"] and holds_files(name)
        }
        """Maps each column such as `mask_liver` to the name of its structure."""
        content = {*self.images, *self.structures, *self.reports.columns, self.of["mask"]}
        content |= {LABEL_NAMES, DIMENSIONS}
        self._metadata = {key: text for key, text in rows.headings.items() if key not in content}

    def cell(self, row: dict[str, str], role: Role) -> str:
        column = self.of[role]
        return row[column] if column else ""

    def metadata(self, row: dict[str, str]) -> dict[str, str]:
        """Returns the cells by which cases may be grouped, under their original headings."""
        return {heading: row[column] for column, heading in self._metadata.items()}


def patient_warnings(table: Path, rows: tables.Rows, columns: Columns) -> list[Problem]:
    """Warns about missing patient ids, which can put one patient's scans in different splits."""
    if column := columns.of["patient"]:
        blank = [number for number, row in rows.items() if not row[column]]
        message = (
            f"has no {rows.headings[column]} in {counted(len(blank), 'row')}, such as row "
            f"{min(blank, default=0)}. Each of those rows counts as a separate patient."
        )
        return [Problem(table, "warning", message)] if blank else []
    for column, heading in rows.headings.items():
        is_id = _ID_NAMES.fullmatch(column) and column not in columns.images
        if is_id and len(rows) / 50 < len({row[column] for row in rows.values()}) < len(rows):
            message = (
                f"has no patient column, but values of {heading} repeat. If rows that share a "
                f"value must stay in one split, add {_set_option('patient', heading)}."
            )
            return [Problem(table, "warning", message)]
    return []


def unused_column_warnings(
    table: Path, rows: tables.Rows, used: Collection[object]
) -> list[Problem]:
    """Warns about unused columns that look like labels or reports, if a table gave only scans."""
    likely: dict[Role, list[str]] = defaultdict(list)
    for column, heading in rows.headings.items():
        cells = [row[column] for row in rows.values() if row[column]]
        if column in used or _ID_NAMES.fullmatch(column) or not cells:
            continue
        if fmean(len(cell.split()) for cell in cells) >= MIN_REPORT_WORDS:
            likely["text"].append(heading)
        elif 1 < len({*cells}) <= min(MAX_LIKELY_CLASSES, len(cells) / 3):
            likely["label"].append(heading)
    messages = (
        f"has no column `{role}`. To use {' or '.join(headings[:5])} instead, "
        f"add {_set_option(role, headings[0])}."
        for role, headings in likely.items()
    )
    return [Problem(table, "warning", message) for message in messages]


def find_rows(table: Path, settings: DataSettings, role: Role) -> tables.Rows | None:
    usual = _names(role, settings)

    def is_header(cells: Sequence[str]) -> bool:
        # A line that was split at the wrong separator still has the right one in its cells.
        words = [cell for cell in cells if cell.replace("_", "").isalnum()]
        channels = [word for word in words if word.startswith("image_")]
        return any(cell in usual for cell in cells) or (role == "image" and len(channels) > 1)

    return tables.read_table(table, is_header)


def read_rows(table: Path, settings: DataSettings, role: Role) -> tables.Rows:
    """Reads a table that must have a column for `role`."""
    rows = find_rows(table, settings, role)
    if rows is None:
        name = (role == "image" and tables.find_scan_column(table)) or "NAME"
        raise UnusableFile(
            table,
            f"has no column `{_names(role, settings)[0]}`. "
            f"Add one, or name it with {_set_option(role, name)}.",
        )
    if not rows:
        raise UnusableFile(table, "has a header but no rows. Add a row for each case.")
    for row in rows.values():
        row.update({key: tables.unquoted(cell) for key, cell in row.items() if cell[:1] == "'"})
    return rows


def find_tables(folder: Path, settings: DataSettings, role: Role) -> list[Path]:
    """Returns the tables directly in a folder that have a column for `role`."""
    read = ((path, find_rows(path, settings, role)) for path in _tables_in(folder))
    return [path for path, rows in read if rows and not holds_probabilities(rows)]


def _tables_in(folder: Path) -> list[Path]:
    files = [*filter(is_table, entries_in(folder))]
    # A table that medloom saved among the data is not ground truth, even with a note added to it.
    outputs = FileManifest(folder).versions if files else {}
    return [path for path in files if path.name not in outputs]


def unused_table_warnings(folder: Path, read: Collection[Path]) -> list[Problem]:
    """Warns about tables that list scans, but are not read."""
    causes = {path: _why_unread(path) for path in _tables_in(folder) if path not in read}
    manifest = FileManifest(folder)
    for name in manifest.versions:
        if is_table(folder / name) and manifest.status(name, "inspection") is Status.EDITED:
            causes[folder / name] = "was edited, but is read only if you give it as the data."
    return [Problem(path, "warning", cause) for path, cause in causes.items() if cause]


def _why_unread(table: Path) -> str | None:
    if not (name := tables.find_scan_column(table)):
        return None
    rows = tables.read_table(table, lambda cells: "label" in cells)
    if rows and holds_probabilities(rows):
        return "holds predicted probabilities, and is not read. To use it, give it as the data."
    return f"has no column `image`, and is not read. To use it, add {_set_option('image', name)}."


def _set_option(role: Role, heading: str) -> str:
    return f"--set {shlex.quote(f'data.columns.{role}={heading}')}"


def is_table(path: Path) -> bool:
    return names.has_suffix(path, tables.SUFFIXES) and path.is_file()
