"""Reads tables, including the conventions of CheXpert, ISIC, RSNA and SIIM.

CheXpert has one table per split, and ISIC a metadata table next to its ground truth. The chest
X-ray test sets of the zero-shot literature get the test cases that ACE-LoRA evaluates on.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from medloom.data.cases import Case, Discovered, Problem, Source, modality_name
from medloom.data.classes import UNCERTAIN
from medloom.data.labels import label_key
from medloom.data.layouts.columns import Columns, read_rows
from medloom.data.layouts.table import read_case_table
from medloom.data.settings import DataSettings
from medloom.data.splits import split_name
from medloom.io.files import UnusableFile
from medloom.io.names import DICOM, has_suffix
from medloom.io.tables import Rows, read_table

NO_FINDING = "No Finding"
CHEXPERT_FIVE = ("Atelectasis", "Cardiomegaly", "Consolidation", "Edema", "Pleural Effusion")
RSNA_COLUMNS = {"patientid", "x", "y", "width", "height", "target"}
SIIM_COLUMNS = {"imageid", "encodedpixels"}


def read_tables(tables: Sequence[Path], settings: DataSettings) -> Discovered:
    """Reads one table, or a folder's tables, which must be named for splits as in CheXpert."""
    tables = [table for table in tables if table not in map(_metadata_of, tables)]
    if len(tables) == 1:
        return _with_lesions(_read_any_table(tables[0], settings), tables[0], settings)
    splits = [split_name(table.name.partition(".")[0]) for table in tables]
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
            labels = (
                case.class_labels
                if case.class_labels is None
                else dict.fromkeys(missing, UNCERTAIN) | case.class_labels
            )
            result.cases.append(
                replace(case, source=source, split=case.split or split, class_labels=labels)
            )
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
            case = Case(source, (files[name],), (modality_name(""),), name, patient=name)
            labels = {finding if name in positive else NO_FINDING: 1}
            result.cases.append(
                replace(case, split="test" if name in test else None, class_labels=labels)
            )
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
        [
            names[key]
            for name, value in (case.class_labels or {}).items()
            if value == 1
            if (key := label_key(name)) in names
        ]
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


def _metadata_of(table: Path) -> Path | None:
    name, changes = re.subn(r"(?<=_)GroundTruth(?=\.)", "Metadata", table.name)
    return table.with_name(name) if changes and table.with_name(name).is_file() else None


def _with_lesions(discovered: Discovered, table: Path, settings: DataSettings) -> Discovered:
    """Groups ISIC's images by lesion, so that no lesion is divided between splits."""
    if not (metadata := _metadata_of(table)):
        return discovered
    rows = read_rows(metadata, settings, "image")
    columns = Columns(metadata, rows, DataSettings())
    patients = {columns.cell(row, "image"): columns.cell(row, "patient") for row in rows.values()}
    cases = [
        replace(case, patient=patients.get(case.name) or case.patient) for case in discovered.cases
    ]
    return Discovered(cases, discovered.problems)
