"""MIMIC-CXR as published: ids in place of paths, and findings and reports by study."""

import re
from pathlib import Path

from medloom.core.errors import counted
from medloom.data.cases import UNKNOWN, Case, Discovered, Problem, Source
from medloom.data.layouts.class_columns import TableClasses, read_classes
from medloom.data.settings import DataSettings
from medloom.data.splits import split_name
from medloom.io.files import UnusableFile
from medloom.io.tables import Rows, read_table

_TABLE = re.compile(r"mimic-cxr-[\d.]+-(split|metadata|chexpert|negbio)\.csv(\.gz)?")
_IDS = ("subject_id", "study_id", "dicom_id")


def mimic_tables(path: Path) -> dict[str, Path]:
    """By kind, for their folder or any one of them; none unless some table lists the images."""
    if not (path.is_dir() or _TABLE.fullmatch(path.name)):
        return {}
    files = sorted((path if path.is_dir() else path.parent).glob("mimic-cxr-*"))
    tables = {own[1]: file for file in (*files, path) if (own := _TABLE.fullmatch(file.name))}
    if path == tables.get("negbio"):
        tables["chexpert"] = path
    return tables if tables.keys() & {"split", "metadata"} else {}


def read_mimic(tables: dict[str, Path], settings: DataSettings) -> Discovered:
    table, found = tables.get("split") or tables["metadata"], Discovered()
    classes, studies = TableClasses((), False, {}), {}
    if labelled := tables.get("chexpert") or tables.get("negbio"):
        rows = _rows(labelled, _IDS[:2])
        classes = read_classes(labelled, rows, None, _IDS, settings, found.problems)
        studies = {
            row["study_id"]: classes.class_labels.get(number) for number, row in rows.items()
        }
    source, absent = Source(table, classes=classes.names, multi_label=True), []
    for row in _rows(table, _IDS).values():
        patient, study, image = (row[column] for column in _IDS)
        folder = f"files/p{patient[:2]}/p{patient}/s{study}"
        files = [table.parent / folder / f"{image}{suffix}" for suffix in (".jpg", ".dcm", ".png")]
        if not (file := next(filter(Path.is_file, files), None)):
            absent.append(f"{folder}/{image}.jpg")
            continue
        found.cases.append(
            Case(
                source,
                (file,),
                (UNKNOWN,),
                file.stem,
                f"p{patient}",
                split=split_name(row.get("split", "")),
                class_labels=studies.get(study),
                report=f"{folder}.txt" if (table.parent / f"{folder}.txt").is_file() else None,
            )
        )
    if absent:  # few download all of it
        message = f"lists {counted(len(absent), 'image')} that do not exist, such as {absent[0]}."
        found.problems.append(Problem(table, "warning" if found.cases else "error", message))
    return found


def _rows(table: Path, columns: tuple[str, ...]) -> Rows:
    if not (rows := read_table(table, lambda cells: {*cells} >= {*columns})):
        raise UnusableFile(table, f"needs the columns {', '.join(columns)}. Download it again.")
    return rows
