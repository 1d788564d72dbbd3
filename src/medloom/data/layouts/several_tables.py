"""Tables that belong together: CheXpert's, one a split, and ISIC's truth with its metadata."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from medloom.data.cases import Discovered
from medloom.data.classes import UNCERTAIN
from medloom.data.layouts.columns import Columns, read_rows
from medloom.data.layouts.published_tests import read_any_table
from medloom.data.settings import DataSettings
from medloom.data.splits import split_name
from medloom.io.files import UnusableFile


def read_tables(tables: Sequence[Path], settings: DataSettings) -> Discovered:
    """One table, or all those of a folder."""
    tables = [own for own in tables if own not in map(_metadata_of, tables)]
    if len(tables) == 1:
        return _with_lesions(read_any_table(tables[0], settings), tables[0], settings)
    splits = [split_name(own.name.partition(".")[0]) for own in tables]
    if None in splits or len({*splits}) < len(splits):
        listed = ", ".join(own.name for own in tables)
        raise UnusableFile(
            tables[0].parent, f"holds several tables of scans ({listed}). Name the one to use."
        )
    parts, found = [read_any_table(own, settings) for own in tables], Discovered()
    sources = [case.source for part in parts for case in part.cases[:1]]
    if sources:
        classes = tuple(dict.fromkeys(name for own in sources for name in own.classes))
        several = any(own.multi_label for own in sources)
        source = replace(sources[0], classes=classes, multi_label=several)
    for part, split in zip(parts, splits, strict=True):
        for case in part.cases:
            # A finding that this table has no column for is unknown there.
            lacking = {*source.classes} - {*case.source.classes} if source.multi_label else ()
            marks = (
                case.class_labels
                if case.class_labels is None
                else dict.fromkeys(lacking, UNCERTAIN) | case.class_labels
            )
            found.cases.append(
                replace(case, source=source, split=case.split or split, class_labels=marks)
            )
        found.problems += part.problems
    return found


def _metadata_of(table: Path) -> Path | None:
    name, changes = re.subn(r"(?<=_)GroundTruth(?=\.)", "Metadata", table.name)
    return table.with_name(name) if changes and table.with_name(name).is_file() else None


def _with_lesions(found: Discovered, table: Path, settings: DataSettings) -> Discovered:
    """ISIC has several images of many a lesion, which must not be divided between splits."""
    if not (metadata := _metadata_of(table)):
        return found
    rows = read_rows(metadata, settings, "image")
    columns = Columns(metadata, rows, DataSettings())
    patients = {columns.cell(row, "image"): columns.cell(row, "patient") for row in rows.values()}
    cases = [replace(own, patient=patients.get(own.name) or own.patient) for own in found.cases]
    return Discovered(cases, found.problems)
