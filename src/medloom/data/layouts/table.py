"""A table with a row a case, and paths relative to itself."""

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
    split_channel,
)
from medloom.data.labels import read_label_names
from medloom.data.layouts.channels import telling_names
from medloom.data.layouts.class_columns import read_classes
from medloom.data.layouts.columns import (
    Columns,
    doubts_about_patients,
    doubts_about_unread,
    read_rows,
)
from medloom.data.layouts.dicom import SeriesFinder, with_series
from medloom.data.layouts.folder_names import patient_by_path, split_of_folder
from medloom.data.layouts.paths import TablePaths
from medloom.data.layouts.structures import with_mask
from medloom.data.settings import DataSettings
from medloom.data.splits import split_name, unknown_split
from medloom.io import names
from medloom.io.files import UnusableFile
from medloom.io.tables import Rows


def read_case_table(table: Path, settings: DataSettings) -> Discovered:
    rows = read_rows(table, settings, "image")
    columns = Columns(table, rows, settings)
    if not columns.images:
        raise UnusableFile(table, "has no column of files. Add one named `image`.")
    found = Discovered()
    taken = {*columns.of.values(), *columns.images, *columns.structures, *columns.reports.taken}
    classes = read_classes(table, rows, columns.of["label"], taken, settings, found.problems)
    source = Source(table, read_label_names(table.parent), None, classes.names, classes.multi_label)
    found.problems += doubts_about_patients(table, rows, columns)
    read_row = _RowReader(source, rows, columns)
    with progress("Finding", len(rows)) as advance:
        for number, row in rows.items():
            try:
                marks, report = classes.class_labels.get(number), columns.reports.report(row)
                found.cases.append(
                    replace(read_row(row, number), class_labels=marks, report=report)
                )
            except UnusableFile as error:
                found.problems.append(Problem.of(error))
            advance("")
    if not any(case.class_labels or case.mask or case.report for case in found.cases):
        found.problems += doubts_about_unread(table, rows, taken)
    if not columns.of["split"]:
        found.problems += _doubts_about_splits(table, found.cases)
    return found


def _doubts_about_splits(table: Path, cases: Sequence[Case]) -> list[Problem]:
    """Folders name the splits only where the folder is the data."""
    folders = {case.images[0].parent for case in cases}
    below = (own.relative_to(table.parent) for own in folders if own.is_relative_to(table.parent))
    splits = {next(filter(None, map(split_of_folder, own.parts)), None) for own in below}
    if len(named := sorted(filter(None, splits))) < 2:
        return []
    message = (
        f"has no `split` column, so training mixes the scans of the folders {' and '.join(named)}. "
        "Add one to keep them apart."
    )
    return [Problem(table, "warning", message)]


class _RowReader:
    def __init__(self, source: Source, rows: Rows, columns: Columns) -> None:
        self._source, self._columns = source, columns
        of_files = [*filter(None, (*columns.images, *columns.structures, columns.of["mask"]))]
        cells = (row[column] for row in rows.values() for column in of_files)
        self._paths, self._finder = TablePaths(source.path, cells), SeriesFinder()
        self._ids = {
            column
            for column in of_files
            if self._paths.holds_ids(row[column] for row in rows.values())
        }
        named = [column.removeprefix("image_") for column in columns.images]
        self._channel_names = telling_names(named)
        self._modalities = [
            own if own in ("ct", "mr", "pet") else None for own in map(modality_name, named)
        ]

    def __call__(self, row: dict[str, str], number: int) -> Case:
        table, columns = self._source.path, self._columns
        if blank := [column for column in columns.images if not row[column]]:
            raise UnusableFile(
                table, f"has no {blank[0]} in row {number}. Fill it in, or remove the row."
            )
        split = columns.cell(row, "split")
        if split and not split_name(split):
            raise UnusableFile(table, unknown_split(split, number))

        def file(column: str) -> Path:
            is_mask = column not in columns.images
            return self._paths.find(row[column], number, column in self._ids, is_mask)

        images = tuple(map(file, columns.images))
        if names.is_2d_image(images[0]) and len(images) > 1:
            raise UnusableFile(
                table, f"has several pictures in row {number}. Give each its own row."
            )
        modality = modality_name(columns.cell(row, "modality"))
        modalities = tuple(own or modality for own in self._modalities)
        case = Case(
            self._source, images, modalities, "", "", None, split_name(split), self._channel_names
        )
        if (column := columns.of["mask"]) and row[column]:
            case = with_mask(case, file(column))
        elif own := [
            Structure(file(key), name) for key, name in columns.structures.items() if row[key]
        ]:
            case = replace(case, mask=own[0].path, structures=tuple(own))
        if case.mask in images:
            raise UnusableFile(
                images[0], f"(row {number} of {table.name}) has no mask but itself. Give its mask."
            )
        return self._named(case, columns.cell(row, "patient"))

    def _named(self, case: Case, patient: str) -> Case:
        mask = case.structures[0].path if case.structures else case.mask
        as_volume = len(case.images) > 1 or bool(mask and not names.is_2d_image(mask))
        series = [self._finder.at(path, as_volume) for path in case.images]
        place = series[0].place if series[0] else case.images[0]
        # Whichever channel comes first, `NAME_0001` belongs to the case NAME.
        name, channel = split_channel(place)
        if series[0] or (channel and len(series) == 1):
            name = names.stem(place)
        if not (given := patient):
            # From the table's folder on, however the path is spelt, so that the data can move.
            ours, theirs = self._source.path.parts[:-1], place.parts[:-1]
            pairs = enumerate(zip(ours, theirs, strict=False))
            shared = next((n for n, (one, other) in pairs if one != other), len(ours))
            patient = patient_by_path(theirs[shared:], name, names.is_2d_image(place))
        return with_series(replace(case, name=name, patient=patient), series, bool(given))
