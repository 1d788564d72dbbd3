"""Patient-level training, validation and test splits, subsets, and cross-validation folds."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from pathlib import Path

from medloom.core.errors import UserError, counted
from medloom.core.seeds import stable_hash
from medloom.data.cases import Case, Problem, Source
from medloom.data.labels import classes_of
from medloom.io.files import pretty_path

SPLITS = ("train", "val", "test")
VAL_ONE_IN = 5
IF_IDS_COINCIDE = "If the ids only coincide, add --set data.patient_ids=per-source."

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
    patients: dict[Hashable, set[Hashable]] = defaultdict(set)
    for case in cases:
        if case.source.key not in already_split and case.patient_key not in assigned:
            patients[case.source.key].add(case.patient_key)
    spellings = _spellings(cases)
    for keys in patients.values():
        hashes = {key: stable_hash(spellings[key]) for key in keys}
        assigned |= dict.fromkeys(_val_patients(hashes), "val")
    return [
        replace(case, split=case.split or assigned.get(case.patient_key, "train")) for case in cases
    ]


def _spellings(cases: Sequence[Case]) -> dict[Hashable, str]:
    """Returns the text to hash for each patient, which does not depend on the cases' order."""
    spellings: dict[Hashable, str] = {}
    for case in cases:
        key = case.patient_key
        spellings[key] = min(case.patient, spellings.get(key, case.patient))
    return spellings


def _val_patients(hashes: dict[Hashable, int]) -> list[Hashable]:
    if len(hashes) < VAL_ONE_IN:
        return []
    chosen = [patient for patient in hashes if hashes[patient] % VAL_ONE_IN == 0]
    # With few patients the hash may select none. The one with the lowest hash is then used.
    lowest = min(hashes.values())
    return chosen or [patient for patient in hashes if hashes[patient] == lowest]


def subsample_cases(cases: Sequence[Case], count: int) -> list[Case]:
    """Takes `count` cases in a fixed random order of patients, so that subsets are nested."""
    order = sorted(range(len(cases)), key=lambda index: stable_hash(f"few/{cases[index].patient}"))
    return [cases[index] for index in sorted(order[:count])]


def fraction_of_patients(cases: Sequence[Case], fraction: float, seed: int) -> list[Case]:
    """Returns the cases of a stratified fraction of the patients. Subsets of one seed are nested.

    Patients are stratified by their rarest class. Every class is represented, even if that takes
    more than `fraction`, and further patients keep the classes in proportion.
    """
    classes: dict[Hashable, set[str]] = defaultdict(set)
    for case in cases:
        classes[case.patient_key].update(classes_of(case))
    sizes = Counter(name for names in classes.values() for name in names)
    groups, spellings = defaultdict(list), _spellings(cases)
    for patient in sorted(classes, key=lambda key: stable_hash(f"share/{seed}/{spellings[key]}")):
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


def number_of_patients(cases: Sequence[Case], count: int, seed: int) -> list[Case]:
    """Does the same as `fraction_of_patients`, for a number of them."""
    if count > (total := len({case.patient_key for case in cases})):
        raise UserError(
            f"{counted(count, 'labelled training patient')} cannot be chosen, since the data has "
            f"only {total}. Give a lower number."
        )
    return fraction_of_patients(cases, count / total, seed)


def patients_in_two_splits(cases: Sequence[Case]) -> list[Problem]:
    """Warns of patients in two splits, and of sources that share patients but lack splits."""
    first: dict[Hashable, Case] = {}
    problems = []
    for case in cases:
        if case.split and (other := first.setdefault(case.identity, case)).split != case.split:
            is_elsewhere = other.source.key != case.source.key
            where = f" of {_title(other.source)}" * is_elsewhere
            message = (
                f"is in {case.split}, but its patient {case.patient} is also in {other.split}"
                f"{where}, which inflates the metrics. Keep each patient in one split."
            ) + f" {IF_IDS_COINCIDE}" * is_elsewhere
            problems.append(Problem(case.images[0], "warning", message))
    return problems + _shared_patients(cases)


def _shared_patients(cases: Sequence[Case]) -> list[Problem]:
    first: dict[Hashable, Case] = {}
    shared: dict[tuple[Path, str], set[Hashable]] = defaultdict(set)
    for case in cases:
        other = first.setdefault(case.identity, case)
        if other.source.key != case.source.key and not (case.split and other.split):
            shared[case.source.path, _title(other.source)].add(case.identity)
    advice = (
        "Training on both keeps each patient in one split, but neither is an independent test "
        f"set for the other. {IF_IDS_COINCIDE}"
    )
    return [
        Problem(path, "warning", f"shares {counted(len(keys), 'patient')} with {title}. {advice}")
        for (path, title), keys in shared.items()
    ]


def _title(source: Source) -> str:
    return source.data_set or pretty_path(source.path)


def parse_fold(text: str) -> tuple[int, int]:
    """Parses `K/N` into K, counted from 1, and N. Fold 0 is fold N, for loops that start at 0."""
    match = re.fullmatch(r"(\d{1,6}) */ *(\d{1,6})", text.strip())
    if not match or int(match[2]) < max(2, int(match[1])):
        raise ValueError("write K/N, as in 1/5, with N at least 2 and K at most N")
    return int(match[1]) or int(match[2]), int(match[2])


def assign_fold(cases: Sequence[Case], fold: str, listed: Collection[Path] = ()) -> list[Case]:
    """Assigns the splits of one fold. The sources in `listed` have theirs, which others follow."""
    number, count = parse_fold(fold)
    test_patients = {case.patient_key for case in cases if case.split == "test"}
    pooled = [case for case in cases if case.patient_key not in test_patients]
    splits = {c.patient_key: c.split for c in pooled if c.source.path in listed and c.split}
    # Each source is divided evenly. A patient of several sources counts in the first by its path.
    first_sources: dict[Hashable, Path] = {}
    by_source = defaultdict(list)
    for case in sorted(pooled, key=lambda case: str(case.source.path)):
        if case.source.path not in listed and case.patient_key not in splits:
            by_source[first_sources.setdefault(case.patient_key, case.source.path)].append(case)
    for patients in map(_in_stratified_order, by_source.values()):
        splits |= dict.fromkeys(patients, "train")
        splits |= dict.fromkeys(patients[number - 1 :: count], "val")
    return [
        case
        if case.source.path in listed
        else replace(case, split=splits.get(case.patient_key, case.split))
        for case in cases
    ]


def _in_stratified_order(cases: Sequence[Case]) -> list[Hashable]:
    """Orders the patients by their rarest class, so that round-robin folds are stratified."""
    strata: dict[Hashable, set[str]] = defaultdict(set)
    for case in cases:
        # Having a mask counts as a class, since masks may be rare.
        strata[case.patient_key].update(classes_of(case), [""] if case.mask else [])
    sizes = Counter(name for names in strata.values() for name in names)
    spellings = _spellings(cases)

    def order(patient: Hashable) -> tuple[tuple[int, str], int]:
        counts = ((sizes[name], name) for name in strata[patient])
        return min(counts, default=(len(cases) + 1, "")), stable_hash(f"fold/{spellings[patient]}")

    return sorted(strata, key=order)
