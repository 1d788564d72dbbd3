"""The chest X-ray test sets of the zero-shot literature, with the cases that ACE-LoRA scores."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from medloom.data.cases import Case, Discovered, Problem, Source, modality_name
from medloom.data.labels import label_key
from medloom.data.layouts.table import read_case_table
from medloom.data.settings import DataSettings
from medloom.io.files import UnusableFile
from medloom.io.names import DICOM, has_suffix
from medloom.io.tables import Rows, read_table

NO_FINDING = "No Finding"
CHEXPERT_FIVE = ("Atelectasis", "Cardiomegaly", "Consolidation", "Edema", "Pleural Effusion")
RSNA_COLUMNS = {"patientid", "x", "y", "width", "height", "target"}
SIIM_COLUMNS = {"imageid", "encodedpixels"}


def read_any_table(table: Path, settings: DataSettings) -> Discovered:
    """A table of cases, or a competition's own table, which has ids in the place of paths."""
    try:
        found = read_case_table(table, settings)
    except UnusableFile:
        rows = read_table(table, lambda cells: {*cells} >= RSNA_COLUMNS or {*cells} >= SIIM_COLUMNS)
        if not rows:
            raise
        return _rsna(table, rows) if "target" in rows.headings else _siim(table, rows)
    return _as_five_rivals(found) if settings.findings == "auto" else found


def _rsna(table: Path, rows: Rows) -> Discovered:
    """The test split is scikit-learn's `train_test_split` of 15%, with the seed 0."""
    ids = sorted({row["patientid"] for row in rows.values()})
    ill = {row["patientid"] for row in rows.values() if row["target"] in ("1", "1.0")}
    test = np.random.RandomState(0).permutation(ids)[: math.ceil(0.15 * len(ids))]
    return _cases(table, ids, "pneumonia", ill, set(test))


def _siim(table: Path, rows: Rows) -> Discovered:
    """The test split is pandas' `sample` of 30%, with the seed 42."""
    ids = list(dict.fromkeys(row["imageid"] for row in rows.values()))
    ill = {row["imageid"] for row in rows.values() if row["encodedpixels"] not in ("-1", "")}
    test = np.random.RandomState(42).permutation(ids)[: int(0.3 * len(ids))]
    return _cases(table, ids, "pneumothorax", ill, set(test))


def _cases(
    table: Path, ids: Sequence[str], finding: str, ill: Collection[str], test: Collection[str]
) -> Discovered:
    files = {path.stem: path for path in sorted(table.parent.rglob("*")) if has_suffix(path, DICOM)}
    found, source = Discovered(), Source(table, classes=(NO_FINDING, finding))
    for name in ids:
        if name in files:
            case = Case(source, (files[name],), (modality_name(""),), name, patient=name)
            marks = {finding if name in ill else NO_FINDING: 1}
            found.cases.append(
                replace(case, split="test" if name in test else None, class_labels=marks)
            )
        else:
            message = f"lists {name}, but no {name}.dcm is in its folder or below. Put it there."
            found.problems.append(Problem(table, "error" if name in test else "warning", message))
    return found


def _as_five_rivals(found: Discovered) -> Discovered:
    """CheXpert 5×200 may keep all 14 columns. Each row has one of five, and each is as common."""
    names = {label_key(name): name for name in CHEXPERT_FIVE}
    holding = [
        [
            names[key]
            for name, mark in (case.class_labels or {}).items()
            if mark == 1
            if (key := label_key(name)) in names
        ]
        for case in found.cases
    ]
    counts = Counter(tuple(own) for own in holding)
    if {*counts} != {(name,) for name in CHEXPERT_FIVE} or len({*counts.values()}) > 1:
        return found
    source = replace(found.cases[0].source, classes=CHEXPERT_FIVE, multi_label=False)
    cases = [
        replace(case, source=source, class_labels={name: 1})
        for case, [name] in zip(found.cases, holding, strict=True)
    ]
    return Discovered(cases, found.problems)
