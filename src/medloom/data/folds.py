"""Cross-validation: each patient outside `test` is in `val` in one fold, and else in `train`."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from medloom.core.seeds import stable_hash
from medloom.data.cases import Case


def parse_fold(text: str) -> tuple[int, int]:
    """K and N, with K from 1. Fold 0 is fold N, so that a loop may count from either."""
    found = re.fullmatch(r"(\d{1,6}) */ *(\d{1,6})", text.strip())
    if not found or int(found[2]) < max(2, int(found[1])):
        raise ValueError("write K/N, as in 1/5, with N at least 2 and K at most N")
    return int(found[1]) or int(found[2]), int(found[2])


def in_fold(cases: Sequence[Case], fold: str) -> list[Case]:
    """Patients are dealt out like cards, class by class, so that the folds are alike."""
    number, count = parse_fold(fold)
    tested = {case.patient_key for case in cases if case.split == "test"}
    held: dict[tuple[Path, str], set[str]] = defaultdict(set)
    for case in cases:
        if case.patient_key not in tested:
            held[case.patient_key] |= _kinds(case)
    sizes = Counter(name for names in held.values() for name in names)

    def order(patient: tuple[Path, str]) -> tuple[tuple[int, str], int]:
        rarest = min(((sizes[name], name) for name in held[patient]), default=(len(cases) + 1, ""))
        return rarest, stable_hash(f"fold/{patient[1]}")

    splits = dict.fromkeys(held, "train")
    splits |= dict.fromkeys(sorted(held, key=order)[number - 1 :: count], "val")
    return [replace(case, split=splits.get(case.patient_key, case.split)) for case in cases]


def _kinds(case: Case) -> set[str]:
    """Its classes. To have a mask counts as one, since few scans may have any."""
    classes = {name for name, mark in (case.marks or {}).items() if mark > 0}
    return classes | ({""} if case.mask else set())
