"""Which case goes where. A patient is never divided."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from medloom.core.seeds import stable_hash
from medloom.data.cases import Case, Problem

SPLITS = ("train", "val", "test")
VAL_ONE_IN = 5

_SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_name(text: str) -> str | None:
    return _SPELLINGS.get(text.strip().lower())


def unknown_split(text: str, row: int) -> str:
    return f"has the split {text!r} in row {row}. Write train, val or test."


def assign_splits(cases: Sequence[Case]) -> list[Case]:
    """Give every case a split: its own, else its patient's, else by a hash of the patient.

    The hash makes the split the same for every recipe, and keeps it when scans are added.
    """
    given = {case.patient_key: case.split for case in cases if case.split}
    already_split = {case.source.key for case in cases if case.split in ("train", "val")}
    patients: dict[tuple[Path, str | None], set[str]] = defaultdict(set)
    for case in cases:
        if case.source.key not in already_split and case.patient_key not in given:
            patients[case.source.key].add(case.patient)
    for (source, _), names in patients.items():
        given |= {(source, patient): "val" for patient in _val_patients(names)}
    return [
        replace(case, split=case.split or given.get(case.patient_key, "train")) for case in cases
    ]


def _val_patients(patients: set[str]) -> list[str]:
    if len(patients) < VAL_ONE_IN:
        return []
    chosen = [patient for patient in patients if stable_hash(patient) % VAL_ONE_IN == 0]
    # Among a few patients the hash may choose none. One then stands in until it does.
    return chosen or [min(patients, key=stable_hash)]


def first_cases(cases: Sequence[Case], count: int) -> list[Case]:
    """`count` cases, patient by patient in a fixed random order, so that choices are nested."""
    order = sorted(range(len(cases)), key=lambda index: stable_hash(f"few/{cases[index].patient}"))
    return [cases[index] for index in sorted(order[:count])]


def fraction_of_patients(cases: Sequence[Case], share: float, seed: int) -> list[Case]:
    """The cases of the first patients in one order, so that a smaller share lies in a larger.

    Each patient counts towards their rarest class. The order holds every class from the start,
    even if that takes more than the share, and keeps the classes in proportion after that.
    """
    held: dict[tuple[Path, str], set[str]] = defaultdict(set)
    for case in cases:
        held[case.patient_key] |= {
            name for name, mark in (case.class_labels or {}).items() if mark > 0
        }
    sizes = Counter(name for names in held.values() for name in names)
    groups = defaultdict(list)
    for patient in sorted(held, key=lambda key: stable_hash(f"share/{seed}/{key[1]}")):
        groups[min(((sizes[name], name) for name in held[patient]), default=None)].append(patient)
    places = {
        patient: index / len(group)
        for group in groups.values()
        for index, patient in enumerate(group)
    }
    count = max(len(groups), round(share * len(held)))
    chosen = set(sorted(places, key=places.__getitem__)[:count])
    return [case for case in cases if case.patient_key in chosen]


def patients_in_two_splits(cases: Sequence[Case]) -> list[Problem]:
    first: dict[tuple[Path, str], Case] = {}
    problems = []
    for case in cases:
        if case.split and (other := first.setdefault(case.patient_key, case)).split != case.split:
            message = (
                f"is in {case.split}, but its patient {case.patient} is also in {other.split}, "
                "which flatters the scores. Keep each patient in one split."
            )
            problems.append(Problem(case.images[0], "warning", message))
    return problems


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
    classes = {name for name, mark in (case.class_labels or {}).items() if mark > 0}
    return classes | ({""} if case.mask else set())
