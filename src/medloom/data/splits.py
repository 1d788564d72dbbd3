"""Patient-level training, validation and test splits, subsets, and cross-validation folds."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from medloom.core.seeds import stable_hash
from medloom.data.cases import Case, Problem
from medloom.data.labels import classes_of

SPLITS = ("train", "val", "test")
VAL_ONE_IN = 5

_SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_name(text: str) -> str | None:
    return _SPELLINGS.get(text.strip().lower())


def unknown_split_message(text: str, row: int) -> str:
    return f"has the split {text!r} in row {row}. Write train, val or test."


def assign_splits(cases: Sequence[Case]) -> list[Case]:
    """Gives each case its declared split, else its patient's, else one from a hash of the patient.

    The hash makes the split the same for every recipe, and keeps it stable when scans are added.
    """
    assigned = {case.patient_key: case.split for case in cases if case.split}
    already_split = {case.source.key for case in cases if case.split in ("train", "val")}
    patients: dict[tuple[Path, str | None], set[str]] = defaultdict(set)
    for case in cases:
        if case.source.key not in already_split and case.patient_key not in assigned:
            patients[case.source.key].add(case.patient)
    for (source, _), names in patients.items():
        assigned |= {(source, patient): "val" for patient in _val_patients(names)}
    return [
        replace(case, split=case.split or assigned.get(case.patient_key, "train")) for case in cases
    ]


def _val_patients(patients: set[str]) -> list[str]:
    if len(patients) < VAL_ONE_IN:
        return []
    chosen = [patient for patient in patients if stable_hash(patient) % VAL_ONE_IN == 0]
    # With few patients the hash may select none. The one with the lowest hash is then used.
    return chosen or [min(patients, key=stable_hash)]


def subsample_cases(cases: Sequence[Case], count: int) -> list[Case]:
    """Takes `count` cases in a fixed random order of patients, so that subsets are nested."""
    order = sorted(range(len(cases)), key=lambda index: stable_hash(f"few/{cases[index].patient}"))
    return [cases[index] for index in sorted(order[:count])]


def fraction_of_patients(cases: Sequence[Case], fraction: float, seed: int) -> list[Case]:
    """Returns the cases of a stratified fraction of the patients. Subsets of one seed are nested.

    Patients are stratified by their rarest class. Every class is represented, even if that takes
    more than `fraction`, and further patients keep the classes in proportion.
    """
    classes: dict[tuple[Path, str], set[str]] = defaultdict(set)
    for case in cases:
        classes[case.patient_key].update(classes_of(case))
    sizes = Counter(name for names in classes.values() for name in names)
    groups = defaultdict(list)
    for patient in sorted(classes, key=lambda key: stable_hash(f"share/{seed}/{key[1]}")):
        rarest = min(((sizes[name], name) for name in classes[patient]), default=None)
        groups[rarest].append(patient)
    positions = {
        patient: index / len(group)
        for group in groups.values()
        for index, patient in enumerate(group)
    }
    count = max(len(groups), round(fraction * len(classes)))
    chosen = set(sorted(positions, key=positions.__getitem__)[:count])
    return [case for case in cases if case.patient_key in chosen]


def patients_in_two_splits(cases: Sequence[Case]) -> list[Problem]:
    first: dict[tuple[Path, str], Case] = {}
    problems = []
    for case in cases:
        if case.split and (other := first.setdefault(case.patient_key, case)).split != case.split:
            message = (
                f"is in {case.split}, but its patient {case.patient} is also in {other.split}, "
                "which inflates the metrics. Keep each patient in one split."
            )
            problems.append(Problem(case.images[0], "warning", message))
    return problems


def parse_fold(text: str) -> tuple[int, int]:
    """Parses `K/N` into K, counted from 1, and N. Fold 0 is fold N, for loops that start at 0."""
    match = re.fullmatch(r"(\d{1,6}) */ *(\d{1,6})", text.strip())
    if not match or int(match[2]) < max(2, int(match[1])):
        raise ValueError("write K/N, as in 1/5, with N at least 2 and K at most N")
    return int(match[1]) or int(match[2]), int(match[2])


def assign_fold(cases: Sequence[Case], fold: str) -> list[Case]:
    """Assigns the splits of one fold. Patients go to the folds in turn, stratified by class."""
    number, count = parse_fold(fold)
    test_patients = {case.patient_key for case in cases if case.split == "test"}
    strata: dict[tuple[Path, str], set[str]] = defaultdict(set)
    for case in cases:
        if case.patient_key not in test_patients:
            # Having a mask counts as a class, since masks may be rare.
            strata[case.patient_key].update(classes_of(case), [""] if case.mask else [])
    sizes = Counter(name for names in strata.values() for name in names)

    def order(patient: tuple[Path, str]) -> tuple[tuple[int, str], int]:
        counts = ((sizes[name], name) for name in strata[patient])
        return min(counts, default=(len(cases) + 1, "")), stable_hash(f"fold/{patient[1]}")

    splits = dict.fromkeys(strata, "train")
    splits |= dict.fromkeys(sorted(strata, key=order)[number - 1 :: count], "val")
    return [replace(case, split=splits.get(case.patient_key, case.split)) for case in cases]
