"""Reads tables, with the conventions of CheXpert, ChestX-ray14, ISIC, RSNA, SIIM and MIMIC-CXR.

CheXpert has one table per split, and ISIC a table of lesions next to its ground truth. The chest
X-ray test sets of the zero-shot literature get the test cases that ACE-LoRA evaluates on.
MIMIC-CXR has ids instead of paths, and labels and reports per study.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from medloom.core.errors import counted
from medloom.data.cases import UNKNOWN, Case, Discovered, Problem, Source
from medloom.data.labels import UNCERTAIN, classes_of, label_key
from medloom.data.layouts.columns import Columns, read_rows
from medloom.data.layouts.label_columns import TableClasses, read_classes
from medloom.data.layouts.table import read_case_table
from medloom.data.layouts.words import split_in
from medloom.data.settings import DataSettings
from medloom.data.splits import split_name
from medloom.io.files import UnusableFile
from medloom.io.names import DICOM, has_suffix
from medloom.io.tables import Rows, read_table

NO_FINDING = "No Finding"
CHEXPERT_FIVE = ("Atelectasis", "Cardiomegaly", "Consolidation", "Edema", "Pleural Effusion")
RSNA_COLUMNS = {"patientid", "x", "y", "width", "height", "target"}
SIIM_COLUMNS = {"imageid", "encodedpixels"}
_MIMIC_TABLE = re.compile(r"mimic-cxr-[\d.]+-(split|metadata|chexpert|negbio)\.csv(\.gz)?")
_NO_CASES = re.compile(r"BBox_List|sample_submission")
"""Tables of ChestX-ray14 and of challenges that name images, but are not the list of cases."""
_MIMIC_IDS = ("subject_id", "study_id", "dicom_id")


def read_tables(tables: Sequence[Path], settings: DataSettings) -> Discovered:
    """Reads one table, or a folder's tables, which must be named for splits as in CheXpert."""
    tables = [table for table in tables if table not in map(_metadata_of, tables)]
    tables = [table for table in tables if not _NO_CASES.match(table.name)] or tables
    if len(tables) == 1:
        return _read_any_table(tables[0], settings)
    splits = [split_in(table.name.partition(".")[0]) for table in tables]
    if None in splits or len({*splits}) < len(splits):
        listed = ", ".join(table.name for table in tables)
        raise UnusableFile(
            tables[0].parent, f"holds several tables of scans ({listed}). Name the one to use."
        )
    parts, result = [_read_any_table(table, settings) for table in tables], Discovered()
    sources = [case.source for part in parts for case in part.cases[:1]]
    if sources:
        classes = tuple(dict.fromkeys(name for source in sources for name in source.classes))
        multi_label = any(source.multi_label for source in sources)
        source = replace(sources[0], classes=classes, multi_label=multi_label)
    for part, split in zip(parts, splits, strict=True):
        for case in part.cases:
            # A class that has no column in this table is uncertain for its cases.
            missing = {*source.classes} - {*case.source.classes} if source.multi_label else ()
            if (labels := case.class_labels) is not None:
                labels = dict.fromkeys(missing, UNCERTAIN) | labels
            case = replace(case, source=source, split=case.split or split, class_labels=labels)
            result.cases.append(case)
        result.problems += part.problems
    return result


def _read_any_table(table: Path, settings: DataSettings) -> Discovered:
    """Reads a table of cases, or an RSNA or SIIM challenge table, which has ids for paths."""
    try:
        result = read_case_table(table, settings)
    except UnusableFile:
        rows = read_table(table, lambda cells: {*cells} >= RSNA_COLUMNS or {*cells} >= SIIM_COLUMNS)
        if not rows:
            raise
        return _read_rsna(table, rows) if "target" in rows.headings else _read_siim(table, rows)
    result = _with_lesions(result, table, settings)
    return _as_chexpert_5x200(result) if settings.findings == "auto" else result


def _read_rsna(table: Path, rows: Rows) -> Discovered:
    """The test split is scikit-learn's `train_test_split` of 15%, with the seed 0."""
    ids = sorted({row["patientid"] for row in rows.values()})
    positive = {row["patientid"] for row in rows.values() if row["target"] in ("1", "1.0")}
    test = np.random.RandomState(0).permutation(ids)[: math.ceil(0.15 * len(ids))]
    return _challenge_cases(table, ids, "pneumonia", positive, set(test))


def _read_siim(table: Path, rows: Rows) -> Discovered:
    """The test split is pandas' `sample` of 30%, with the seed 42."""
    ids = list(dict.fromkeys(row["imageid"] for row in rows.values()))
    positive = {row["imageid"] for row in rows.values() if row["encodedpixels"] not in ("-1", "")}
    test = np.random.RandomState(42).permutation(ids)[: int(0.3 * len(ids))]
    return _challenge_cases(table, ids, "pneumothorax", positive, set(test))


def _challenge_cases(
    table: Path, ids: Sequence[str], finding: str, positive: Collection[str], test: Collection[str]
) -> Discovered:
    files = {path.stem: path for path in sorted(table.parent.rglob("*")) if has_suffix(path, DICOM)}
    result, source = Discovered(), Source(table, classes=(NO_FINDING, finding))
    for name in ids:
        if name in files:
            case = Case(source, (files[name],), (UNKNOWN,), name, patient=name)
            labels = {finding if name in positive else NO_FINDING: 1}
            split = "test" if name in test else None
            result.cases.append(replace(case, split=split, class_labels=labels))
        else:
            message = f"lists {name}, but no {name}.dcm is in its folder or below. Put it there."
            result.problems.append(Problem(table, "error" if name in test else "warning", message))
    return result


def _as_chexpert_5x200(discovered: Discovered) -> Discovered:
    """Makes CheXpert 5×200 multi-class, since its table may keep all 14 columns.

    It is recognised by each row having exactly one of the five classes, all equally frequent.
    """
    names = {label_key(name): name for name in CHEXPERT_FIVE}
    positives = [
        [names[key] for key in map(label_key, classes_of(case)) if key in names]
        for case in discovered.cases
    ]
    counts = Counter(tuple(classes) for classes in positives)
    if {*counts} != {(name,) for name in CHEXPERT_FIVE} or len({*counts.values()}) > 1:
        return discovered
    source = replace(discovered.cases[0].source, classes=CHEXPERT_FIVE, multi_label=False)
    cases = [
        replace(case, source=source, class_labels={name: 1})
        for case, [name] in zip(discovered.cases, positives, strict=True)
    ]
    return Discovered(cases, discovered.problems)


def ground_truth_tables(folder: Path) -> list[Path]:
    """Returns ISIC's tables, each of which unpacks into a folder of its name."""
    return sorted(
        path for path in folder.glob("*_GroundTruth/*.csv") if path.stem == path.parent.name
    )


def _metadata_of(table: Path) -> Path | None:
    start, found, end = table.name.partition("_GroundTruth.")
    folders = table.parents[:2] if found else ()
    paths = (
        f / f"{start}_{kind}.{end}" for f in folders for kind in ("Metadata", "LesionGroupings")
    )
    return next(filter(Path.is_file, paths), None)


def _with_lesions(discovered: Discovered, table: Path, settings: DataSettings) -> Discovered:
    """Groups ISIC's images by lesion, so that no lesion is divided between splits."""
    if not (metadata := _metadata_of(table)):
        return discovered
    rows = read_rows(metadata, settings, "image")
    columns = Columns(metadata, rows, DataSettings())
    patients = {columns.cell(row, "image"): columns.cell(row, "patient") for row in rows.values()}
    cases = [
        replace(case, patient=patient, patient_id=patient)
        if (patient := patients.get(case.name))
        else case
        for case in discovered.cases
    ]
    return Discovered(cases, discovered.problems)


def mimic_tables(path: Path) -> dict[str, Path]:
    """Returns MIMIC-CXR's tables by kind, given their folder or any one of them.

    The result is empty unless one of the tables lists the images.
    """
    if not (path.is_dir() or _MIMIC_TABLE.fullmatch(path.name)):
        return {}
    files = sorted((path if path.is_dir() else path.parent).glob("mimic-cxr-*"))
    tables = {
        match[1]: file for file in (*files, path) if (match := _MIMIC_TABLE.fullmatch(file.name))
    }
    if path == tables.get("negbio"):
        tables["chexpert"] = path
    return tables if tables.keys() & {"split", "metadata"} else {}


def read_mimic(tables: dict[str, Path], settings: DataSettings) -> Discovered:
    table, result = tables.get("split") or tables["metadata"], Discovered()
    classes, studies = TableClasses((), False, {}), {}
    if label_table := tables.get("chexpert") or tables.get("negbio"):
        rows = _mimic_rows(label_table, _MIMIC_IDS[:2])
        classes = read_classes(label_table, rows, None, _MIMIC_IDS, settings, result.problems)
        studies = {
            row["study_id"]: classes.class_labels.get(number) for number, row in rows.items()
        }
    source, missing = Source(table, classes=classes.names, multi_label=True), []
    for row in _mimic_rows(table, _MIMIC_IDS).values():
        patient, study, image = (row[column] for column in _MIMIC_IDS)
        folder = f"files/p{patient[:2]}/p{patient}/s{study}"
        files = [table.parent / folder / f"{image}{suffix}" for suffix in (".jpg", ".dcm", ".png")]
        if not (file := next(filter(Path.is_file, files), None)):
            missing.append(f"{folder}/{image}.jpg")
            continue
        report = f"{folder}.txt" if (table.parent / f"{folder}.txt").is_file() else None
        split, labels = split_name(row.get("split", "")), studies.get(study)
        case = Case(source, (file,), (UNKNOWN,), file.stem, f"p{patient}", split=split)
        result.cases.append(replace(case, class_labels=labels, report=report))
    if missing:  # partial downloads are common
        message = f"lists {counted(len(missing), 'image')} that do not exist, such as {missing[0]}."
        result.problems.append(Problem(table, "warning" if result.cases else "error", message))
    return result


def _mimic_rows(table: Path, columns: tuple[str, ...]) -> Rows:
    if not (rows := read_table(table, lambda cells: {*cells} >= {*columns})):
        raise UnusableFile(table, f"needs the columns {', '.join(columns)}. Download it again.")
    return rows
