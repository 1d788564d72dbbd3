"""Reads a table with a row for each case."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from medloom.core.console import progress
from medloom.data.cases import (
    Case,
    Discovered,
    Problem,
    Source,
    Structure,
    modality_name,
    named_modality,
    split_channel,
)
from medloom.data.frames import is_saved_frame
from medloom.data.layouts.channels import distinct_channel_names
from medloom.data.layouts.columns import (
    DIMENSIONS,
    LABEL_NAMES,
    Columns,
    patient_warnings,
    read_rows,
    unused_column_warnings,
)
from medloom.data.layouts.dicom import SeriesFinder, with_series
from medloom.data.layouts.label_columns import read_classes
from medloom.data.layouts.label_names import source_named_by, source_with_names
from medloom.data.layouts.masks import with_masks
from medloom.data.layouts.paths import (
    TablePaths,
    path_in,
    patient_by_path,
    split_of_folder,
)
from medloom.data.layouts.words import split_in
from medloom.data.settings import DataSettings
from medloom.data.splits import split_name, unknown_split_message
from medloom.io import names
from medloom.io.files import UnusableFile
from medloom.io.tables import Rows


def read_case_table(table: Path, settings: DataSettings) -> Discovered:
    """Reads a table with one row per case, whose paths are relative to the table."""
    rows = read_rows(table, settings, "image")
    columns = Columns(table, rows, settings)
    if not columns.images:
        raise UnusableFile(table, "has no column of files. Add one named `image`.")
    result = Discovered()
    used = {*columns.of.values(), *columns.images, *columns.structures, *columns.reports.columns}
    used |= {LABEL_NAMES, DIMENSIONS}
    classes = read_classes(table, rows, columns.of["label"], used, settings, result.problems)
    cells = filter(None, (columns.cell(row, "mask") for row in rows.values()))
    masks = [path_in(table.parent, cell) for cell in cells]
    source = source_with_names(table, masks, [table.parent])
    source = replace(source, classes=classes.names, multi_label=classes.multi_label)
    result.problems += patient_warnings(table, rows, columns)
    read_row = _RowReader(source, rows, columns)
    with progress("Finding", len(rows)) as advance:
        for number, row in rows.items():
            try:
                labels, report = classes.class_labels.get(number), columns.reports.report(row)
                case = replace(read_row(row, number), columns=columns.metadata(row))
                result.cases.append(replace(case, class_labels=labels, report=report))
            except UnusableFile as error:
                result.problems.append(Problem.of(error))
            advance("")
    if not any(case.class_labels or case.mask or case.report for case in result.cases):
        result.problems += unused_column_warnings(table, rows, used)
    if not columns.of["split"]:
        result.problems += _split_warnings(table, result.cases)
    return result


def _split_warnings(table: Path, cases: Sequence[Case]) -> list[Problem]:
    """Warns about split folders, which only count when the folder itself is given as the data."""
    folders = {case.images[0].parent for case in cases}
    relative = (f.relative_to(table.parent) for f in folders if f.is_relative_to(table.parent))
    splits = {split_of_folder(name) or split_in(name) for path in relative for name in path.parts}
    if len(split_names := sorted(filter(None, splits))) < 2:
        return []
    message = (
        f"has no `split` column, so training mixes the scans of the folders "
        f"{' and '.join(split_names)}. Add one to keep them apart."
    )
    return [Problem(table, "warning", message)]


def _data_folder(table: Path, rows: Rows, columns: Columns) -> Path:
    """A patient without an id is named by a path from here, so that the data can be moved."""
    if not is_saved_frame(table):
        return table.parent
    scans = [path_in(table.parent, row[columns.images[0]]) for row in rows.values()]
    return Path(os.path.commonpath([scan.parent for scan in scans]))


class _RowReader:
    def __init__(self, source: Source, rows: Rows, columns: Columns) -> None:
        self._source, self._columns = source, columns
        self._sources = {"": source}
        """The source for each cell of `label_names`."""
        file_columns = [*filter(None, (*columns.images, *columns.structures, columns.of["mask"]))]
        cells = (row[column] for row in rows.values() for column in file_columns)
        self._paths, self._finder = TablePaths(source.path, cells), SeriesFinder()
        self._ids = {
            column
            for column in file_columns
            if self._paths.holds_ids(row[column] for row in rows.values())
        }
        self._folder = _data_folder(source.path, rows, columns)
        suffixes = [column.removeprefix("image_") for column in columns.images]
        self._channel_names = distinct_channel_names(suffixes)
        self._modalities = [*map(named_modality, suffixes)]

    def __call__(self, row: dict[str, str], number: int) -> Case:
        table, columns = self._source.path, self._columns
        if blank := [column for column in columns.images if not row[column]]:
            raise UnusableFile(
                table, f"has no {blank[0]} in row {number}. Fill it in, or remove the row."
            )
        split = columns.cell(row, "split")
        if split and not split_name(split):
            raise UnusableFile(table, unknown_split_message(split, number))

        def file(column: str, cell: str = "") -> Path:
            is_mask = column not in columns.images
            return self._paths.find(cell or row[column], number, column in self._ids, is_mask)

        images = tuple(map(file, columns.images))
        if names.is_2d_image(images[0]) and len(images) > 1:
            raise UnusableFile(
                table, f"has several 2D images in row {number}. Put each in a separate row."
            )
        source, modalities = self._source_of(row), self._modalities_of(row)
        case = Case(
            source, images, modalities, "", "", None, split_name(split), self._channel_names
        )
        if (column := columns.of["mask"]) and (cell := row[column]):
            is_list = ";" in cell and not os.path.exists(path_in(table.parent, cell))  # noqa: PTH110
            cells = filter(None, map(str.strip, cell.split(";"))) if is_list else [cell]
            case = with_masks(case, [file(column, part) for part in cells] or [file(column)])
        elif structures := [
            Structure(file(key), name) for key, name in columns.structures.items() if row[key]
        ]:
            case = replace(case, mask=structures[0].path, structures=tuple(structures))
        if case.mask in images:
            raise UnusableFile(
                images[0], f"(row {number} of {table.name}) is both image and mask. Give its mask."
            )
        is_volume = row.get(DIMENSIONS) in ("3", "3.0")
        return self._with_name_and_patient(case, columns.cell(row, "patient"), is_volume)

    def _source_of(self, row: dict[str, str]) -> Source:
        if (cell := row.get(LABEL_NAMES, "")) not in self._sources:
            table = self._source.path
            self._sources[cell] = replace(
                source_named_by(path_in(table.parent, cell), table),
                classes=self._source.classes,
                multi_label=self._source.multi_label,
            )
        return self._sources[cell]

    def _modalities_of(self, row: dict[str, str]) -> tuple[str, ...]:
        """A cell such as `ct;pet` has one for each channel, also for those of a 4D file."""
        cells = self._columns.cell(row, "modality").split(";")
        if len(cells) > 1 and len(self._modalities) in (1, len(cells)):
            return tuple(map(modality_name, cells))
        return tuple(declared or modality_name(" ".join(cells)) for declared in self._modalities)

    def _with_name_and_patient(self, case: Case, patient: str, is_volume: bool) -> Case:
        mask = case.structures[0].path if case.structures else case.mask
        as_volume = is_volume or len(case.images) > 1 or bool(mask and not names.is_2d_image(mask))
        series = [self._finder.at(path, as_volume) for path in case.images]
        location = series[0].place if series[0] else case.images[0]
        # Whichever channel comes first, `NAME_0001` belongs to the case NAME.
        name, channel = split_channel(location)
        if series[0] or (channel and len(series) == 1):
            name = names.stem(location)
        if not (declared := patient):
            folder_parts, scan_parts = self._folder.parts, location.parts[:-1]
            pairs = enumerate(zip(folder_parts, scan_parts, strict=False))
            shared = next((n for n, (a, b) in pairs if a != b), len(folder_parts))
            patient = patient_by_path(scan_parts[shared:], name, names.is_2d_image(location))
        case = replace(case, name=name, patient=patient, patient_id=declared or None)
        return with_series(case, series, bool(declared))
