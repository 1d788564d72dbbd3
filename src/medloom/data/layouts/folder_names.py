"""Takes splits, patients and classes from the folders that the scans lie in."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from medloom.data.cases import Case, Discovered, Problem
from medloom.data.layouts.paths import (
    PATIENT_NAMES,
    informative_folders,
    patient_by_path,
    split_of_folder,
)
from medloom.data.layouts.pattern import as_arguments, pattern_of
from medloom.data.layouts.words import only_names_splits, split_in, splits_in, words_of
from medloom.io import names

_CLASS_WORD = re.compile(r"class|label|grade|stage|type|level|score|category|group|birads|age")
_PATIENT_WORD = re.compile(r"case|patient|pat|pt|p|subject|subj|sub|study|id|person|volunteer")
_NUMBERED_SLICE = re.compile(
    r"(.*\d[^\W_]*)([_. -]+(?:slice|frame|img|[sz])?[_-]?)\d+", re.IGNORECASE
)

Parts = tuple[str, ...]


def _folders(case: Case, root: Path) -> Parts:
    return case.place.parts[len(root.parts) : -1]


def with_patient_and_split(case: Case, root: Path) -> Case:
    """Reads the names that leave no doubt, such as `sub-07` and `test`."""
    path, is_2d_image = case.images[0], names.is_2d_image(case.images[0])
    parts = path.parts[len(root.parts) :]
    return replace(
        case,
        patient=patient_by_path(
            parts[:-1], names.stem(path) if is_2d_image else case.name, is_2d_image
        ),
        split=next(filter(None, map(split_of_folder, parts)), None),
    )


def add_splits(discovered: Discovered, root: Path) -> None:
    """Reads folders such as `TestSet`, unless they put every case in the same split."""
    folders = [next(filter(split_in, _folders(case, root)), "") for case in discovered.cases]
    splits = [case.split or split_in(f) for case, f in zip(discovered.cases, folders, strict=True)]
    if len({*splits}) < 2:
        return
    doubtful: dict[str | None, Path] = {}
    for index, (case, folder) in enumerate(zip(discovered.cases, folders, strict=True)):
        if folder and not case.split:
            discovered.cases[index] = replace(case, split=splits[index])
            if not only_names_splits(folder):
                parts = _folders(case, root)
                doubtful.setdefault(splits[index], root.joinpath(*parts[: parts.index(folder) + 1]))
    for split, path in doubtful.items():
        message = (
            f"is taken as a part of the split {split}, because of its name. If it is not, correct "
            "the table that `medloom inspect --table` writes, and give that as the data."
        )
        discovered.problems.append(Problem(path, "warning", message))


def add_classes_and_patients(discovered: Discovered, root: Path, keeps_together: bool) -> None:
    """The classes are the first level of folders that differs, unless those are patients.

    With `keeps_together`, the scans in a patient's folder are given one patient.
    """
    cases = discovered.cases
    folders = [_class_or_patient_folders(_folders(case, root)) for case in cases]
    depth = _patient_depth([parts for parts in folders if parts], cases)
    above = {
        index: parts[:depth]
        for index, parts in enumerate(folders)
        if parts[:depth] and not PATIENT_NAMES.match(parts[0])
    }
    levels = range(min(map(len, above.values()), default=1))
    level = next((n for n in levels if len({p[n] for p in above.values()}) > 1), levels[-1])
    classes = sorted({parts[level] for parts in above.values()})
    if cases:
        source = replace(cases[0].source, classes=tuple(classes))
        labels = {name: {name: 1} for name in classes}
        cases[:] = (
            replace(
                case, source=source, class_labels=labels[above[n][level]] if n in above else None
            )
            for n, case in enumerate(cases)
        )
    fields = dict.fromkeys(classes, "label")
    if depth is not None and keeps_together:
        _keep_folders_together(discovered, folders, depth, root)
    elif depth is None:
        discovered.problems += _numbered_slices_warning(cases, root, fields)


def _class_or_patient_folders(folders: Parts) -> Parts:
    """Drops the folders of splits, but not those of cases, such as `BraTS20_Training_001`."""
    return tuple(
        name
        for name in informative_folders(folders)
        if not splits_in(name) or (name[-2:].isdecimal() and not only_names_splits(name))
    )


def _patient_depth(folders: Sequence[Parts], cases: Sequence[Case]) -> int | None:
    """Returns the first level that has a folder for each patient, if there is one."""
    for depth in range(min(map(len, folders), default=0)):
        sizes = Counter(parts[: depth + 1] for parts in folders)
        is_one_case_each = len(sizes) == len(cases) > 2 and len({c.name for c in cases}) == 1
        # In `Adams/baseline`, a few visits recur under many people.
        if is_one_case_each and len({p[-1] for p in sizes}) < len({p[:-1] for p in sizes}):
            return depth - 1
        if len(sizes) > 1 and (is_one_case_each or _are_ids({parts[-1] for parts in sizes})):
            return depth
    return None


def _are_ids(folders: Collection[str]) -> bool:
    """Ids differ in their numbers, as `HT_4911` and `HT_4912`, but so do `grade1` and `grade2`."""

    def is_id(name: str) -> bool:
        words = [word for word in words_of(name) if not word.isdecimal()]
        digits = max(map(len, re.findall(r"\d+", name)), default=0)
        if any(map(_CLASS_WORD.fullmatch, words)):
            return False
        return digits >= (1 if any(map(_PATIENT_WORD.fullmatch, words)) else 2 if words else 3)

    stems = {re.sub(r"\d+", "", name) for name in folders}
    return all(map(is_id, folders)) and 2 * len(stems) <= len(folders)


def _has_named_patient(case: Case) -> bool:
    return bool(case.patient_id or PATIENT_NAMES.search(case.patient))


def _keep_folders_together(
    discovered: Discovered, folders: Sequence[Parts], depth: int, root: Path
) -> None:
    cases, groups = discovered.cases, defaultdict(list)
    for index, (case, parts) in enumerate(zip(cases, folders, strict=True)):
        if parts and not _has_named_patient(case):
            groups[parts[depth]].append(index)
    if not (shared := {name: group for name, group in groups.items() if len(group) > 1}):
        return
    for name, group in shared.items():
        for index in group:
            cases[index] = replace(cases[index], patient=name)
    files = [case.place for case in cases]
    message = (
        f"has folders such as {min(shared)} that seem to be patients, so the scans in each are "
        "kept together in one split. If they are classes, give "
        f"{as_arguments(pattern_of(files, root, dict.fromkeys(groups, 'label')))} as the data."
    )
    discovered.problems.append(Problem(root, "warning", message))


def _numbered_slices_warning(
    cases: Sequence[Case], root: Path, fields: Mapping[str, str]
) -> list[Problem]:
    """Warns if names such as `HT_4911_12` seem to number the slices of a few patients."""
    unnamed = [case for case in cases if not _has_named_patient(case)]
    matches = [(case, m) for case in unnamed if (m := _NUMBERED_SLICE.fullmatch(case.name))]
    sizes = Counter(match[1] for _, match in matches)
    if len(sizes) < 2 or 2 * sum(size for size in sizes.values() if size > 1) <= len(cases):
        return []
    first, match = next((case, match) for case, match in matches if sizes[match[1]] > 1)
    folders = pattern_of([case.place for case in cases], root, fields).parts[len(root.parts) : -1]
    # A `*` keeps the masks' folders within the search.
    open_folders = (name if name.startswith("{") else "*" for name in folders)
    suffix = first.place.name.removeprefix(first.name)
    pattern = root.joinpath(*open_folders, f"{{patient}}{match[2]}{{number}}{suffix}")
    message = (
        f"shares the name {match[1]} with other scans, which seem to be of one patient, but "
        "count as separate ones. To keep a patient in one split, give "
        f"{as_arguments(pattern)} as the data."
    )
    return [Problem(first.place, "warning", message)]
