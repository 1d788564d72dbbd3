"""A table of `case`, `patient`, `split` and labels, beside scans that a layout describes."""

from dataclasses import replace
from pathlib import Path

from medloom.data.cases import Discovered, Problem
from medloom.data.layouts.class_columns import read_classes
from medloom.data.layouts.columns import Columns, read_rows
from medloom.data.settings import DataSettings
from medloom.data.splits import split_name, unknown_split
from medloom.io.files import UnusableFile
from medloom.io.names import stem


def add_patients_and_splits(found: Discovered, table: Path, settings: DataSettings) -> None:
    rows = read_rows(table, settings, "case")
    columns = Columns(table, rows, settings)
    places = {case.name: index for index, case in enumerate(found.cases)}
    if len(places) < len(found.cases):
        raise UnusableFile(table, "names cases, but scans share a name. Add an `image` column.")
    # A `label` beside `volume_ml` names a structure that `predict` measured.
    label = None if "volume_ml" in rows.headings else columns.of["label"]
    classes = read_classes(table, rows, label, {*columns.of.values()}, settings, found.problems)
    if classes.names and found.cases:
        source = replace(
            found.cases[0].source, classes=classes.names, multi_label=classes.multi_label
        )
        found.cases = [replace(case, source=source, class_labels=None) for case in found.cases]
    for number, row in rows.items():
        name, split = columns.cell(row, "case"), columns.cell(row, "split")
        index = places.get(name, places.get(stem(Path(name))))
        if index is None:
            message = f"names the case {name!r} in row {number}, but there is no such scan."
            found.problems.append(Problem(table, "warning", message))
        elif split and not split_name(split):
            raise UnusableFile(table, unknown_split(split, number))
        else:
            case = found.cases[index]
            patient = columns.cell(row, "patient") or case.patient
            found.cases[index] = replace(
                case,
                patient=patient,
                split=split_name(split) or case.split,
                class_labels=classes.class_labels.get(number, case.class_labels),
            )
