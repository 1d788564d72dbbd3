"""The table of `inspect --table`: the cases as medloom understood them, in a form that it reads."""

import os
from collections.abc import Sequence
from pathlib import Path

from medloom.core.errors import UserError
from medloom.data.cases import UNKNOWN, Case
from medloom.data.labels import Classes, classes_of, label_key
from medloom.data.layouts.columns import DEFAULT_HEADINGS, DIMENSIONS, LABEL_NAMES
from medloom.data.layouts.masks import structure_names
from medloom.io.files import UnusableFile
from medloom.io.outputs import OutputFolder
from medloom.io.tables import column_key

Row = dict[str, object]


def checked_table_folder(table: Path, sources: Sequence[str]) -> OutputFolder:
    """Returns the folder of the table, or refuses a table that could not be written."""
    if table.suffix.lower() != ".csv" or table.is_dir():
        raise UnusableFile(table, "cannot hold the table. Give --table a file that ends in .csv.")
    folder = OutputFolder(table.parent, "inspection", inputs=sources, flag="--table")
    folder.check([table.name])
    return folder


def table_rows(cases: Sequence[Case], folder: Path, with_classes: bool) -> list[Row]:
    """Paths are relative to `folder`."""
    if any(case.source.data_set for case in cases):
        raise UserError("SAT's JSON Lines are a table already. Edit that file, and omit --table.")
    if len({(len(case.images), case.channel_names) for case in cases}) > 1:
        raise UserError("these cases differ in their channels. Write a --table for each source.")
    has_several_sources = len({case.source.path for case in cases}) > 1
    has_dicom = any(case.series and case.dimensions == 3 for case in cases)
    rows: list[Row] = []
    for case, classes in zip(cases, _class_cells(cases, with_classes), strict=True):
        is_local = has_several_sources and (case.has_local_id or not case.patient_id)
        row = _file_cells(case, folder) | classes
        row["patient"] = f"{case.source.name}/{case.patient}" if is_local else case.patient
        row["split"] = case.split or ""
        if case.dimensions == 3 and case.modalities != (UNKNOWN,):
            row["modality"] = ";".join(case.modalities)
        row |= {"text": case.report} if case.report else {}
        row |= {DIMENSIONS: case.dimensions} if has_dicom else {}
        rows.append(row)
    taken = {column_key(name) for row in rows for name in row}
    if not any(name.startswith("mask_") for name in taken):
        rows = [{"mask": ""} | row for row in rows]
    elif "mask" in taken:
        raise UserError("a table cannot list both label maps and a file for each structure.")
    taken.update(*DEFAULT_HEADINGS.values())
    for row, case in zip(rows, cases, strict=True):
        others = (case.columns or {}).items()
        row |= {name: cell for name, cell in others if column_key(name) not in taken}
    headings = sorted({name: None for row in rows for name in row}, key=_rank)
    return [{name: row.get(name, "") for name in headings} for row in rows]


def _rank(heading: str) -> int:
    """The files come first."""
    return next((n for n, start in enumerate(("image", "mask")) if heading.startswith(start)), 2)


def _file_cells(case: Case, folder: Path) -> Row:
    def relative(path: Path) -> str:
        return Path(os.path.relpath(path, folder)).as_posix()

    def scan(path: Path) -> str:
        series = case.series_of(path)
        return relative(series.place if series and series.place.is_dir() else path)

    channels = case.channel_names or [f"{number:04d}" for number in range(len(case.images))]
    headings = [f"image_{name}" for name in channels] if len(case.images) > 1 else ["image"]
    row: Row = dict(zip(headings, map(scan, case.images), strict=True))
    spellings = {label_key(name): name for name in (case.source.labels or {}).values()}
    for part in (part for part in case.structures if part.name):
        row[f"mask_{spellings[label_key(structure_names(part)[0])]}"] = relative(part.path)
    masks = [part.path for part in case.structures if not part.name]
    if case.mask and not case.structures:
        masks = [case.mask, *case.further_masks]
    if masks:
        row["mask"] = ";".join(map(relative, masks))
    if case.source.label_names:
        row[LABEL_NAMES] = relative(case.source.label_names)
    return row


def _class_cells(cases: Sequence[Case], with_classes: bool) -> list[Row]:
    classes = Classes.of(cases)
    if not with_classes:
        return [{} for _ in cases]
    if classes.multi_label:
        return [dict(zip(classes.names, row, strict=True)) for row in classes.truth(cases).tolist()]
    return [{"label": "".join(classes_of(case))} for case in cases]
