"""Reads MIMIC-CXR as published, with ids instead of paths, and labels and reports per study."""

import re
from pathlib import Path

from medloom.core.errors import counted
from medloom.data.cases import UNKNOWN, Case, Discovered, Problem, Source
from medloom.data.layouts.label_columns import TableClasses, read_classes
from medloom.data.settings import DataSettings
from medloom.data.splits import split_name
from medloom.io.files import UnusableFile
from medloom.io.tables import Rows, read_table

_TABLE = re.compile(r"mimic-cxr-[\d.]+-(split|metadata|chexpert|negbio)\.csv(\.gz)?")
_IDS = ("subject_id", "study_id", "dicom_id")


def mimic_tables(path: Path) -> dict[str, Path]:
    """Returns MIMIC-CXR's tables by kind, given their folder or any one of them.

    The result is empty unless one of the tables lists the images.
    """
    if not (path.is_dir() or _TABLE.fullmatch(path.name)):
        return {}
    files = sorted((path if path.is_dir() else path.parent).glob("mimic-cxr-*"))
    tables = {match[1]: file for file in (*files, path) if (match := _TABLE.fullmatch(file.name))}
    if path == tables.get("negbio"):
        tables["chexpert"] = path
    return tables if tables.keys() & {"split", "metadata"} else {}


def read_mimic(tables: dict[str, Path], settings: DataSettings) -> Discovered:
    table, result = tables.get("split") or tables["metadata"], Discovered()
    classes, studies = TableClasses((), False, {}), {}
    if label_table := tables.get("chexpert") or tables.get("negbio"):
        rows = _rows(label_table, _IDS[:2])
        classes = read_classes(label_table, rows, None, _IDS, settings, result.problems)
        studies = {
            row["study_id"]: classes.class_labels.get(number) for number, row in rows.items()
        }
    source, missing = Source(table, classes=classes.names, multi_label=True), []
    for row in _rows(table, _IDS).values():
        patient, study, image = (row[column] for column in _IDS)
        folder = f"files/p{patient[:2]}/p{patient}/s{study}"
        files = [table.parent / folder / f"{image}{suffix}" for suffix in (".jpg", ".dcm", ".png")]
        if not (file := next(filter(Path.is_file, files), None)):
            missing.append(f"{folder}/{image}.jpg")
            continue
        result.cases.append(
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
    if missing:  # partial downloads are common
        message = f"lists {counted(len(missing), 'image')} that do not exist, such as {missing[0]}."
        result.problems.append(Problem(table, "warning" if result.cases else "error", message))
    return result


def _rows(table: Path, columns: tuple[str, ...]) -> Rows:
    if not (rows := read_table(table, lambda cells: {*cells} >= {*columns})):
        raise UnusableFile(table, f"needs the columns {', '.join(columns)}. Download it again.")
    return rows
