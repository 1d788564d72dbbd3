"""The groups of duplicates and near-duplicates among the cases, and the warnings about them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from medloom.core.errors import counted
from medloom.data.cases import Problem
from medloom.data.checks import CheckedCase
from medloom.data.duplicates import near_duplicate_groups
from medloom.data.labels import Classes, classes_of, label_key
from medloom.io.files import pretty_path


@dataclass(frozen=True)
class Copy:
    entry: CheckedCase
    is_exact: bool
    """Whether it equals an earlier scan of its group. `check_cases` has reported those."""
    is_expected: bool
    """Whether it is a similar scan of the original's patient, like another phase of the heart."""
    classes_conflict: bool
    masks_conflict: bool

    @property
    def has_conflict(self) -> bool:
        return self.classes_conflict or self.masks_conflict


@dataclass(frozen=True)
class CopyGroup:
    original: CheckedCase
    copies: Sequence[Copy]
    """Those with conflicting labels come first."""
    has_classes: bool

    @property
    def has_conflict(self) -> bool:
        return self.copies[0].has_conflict

    def labels_of(self, entry: CheckedCase, in_mask: bool = False) -> str:
        """Names a case's classes, or else the labels in its mask."""
        if self.has_classes and entry.case.class_labels is not None and not in_mask:
            return ", ".join(classes_of(entry.case)) or "no positive label"
        names = ", ".join(_mask_labels(entry))
        return f"a mask with {names}" if names else "an empty mask" if entry.case.mask else ""


def copy_groups(cases: Sequence[CheckedCase], has_classes: bool) -> list[CopyGroup]:
    """Returns the groups that need attention, those with conflicting labels first.

    `has_classes` is False if the folders that would name the classes are patients.
    """
    signatures = [entry.stats.signature or entry.stats.digest.encode() for entry in cases]
    groups = []
    for indices in near_duplicate_groups(signatures):
        original, *others = sorted((cases[index] for index in indices), key=_is_unlabelled)
        copies = sorted(_copies(original, others, has_classes), key=lambda c: not c.has_conflict)
        if any(copy.has_conflict or not copy.is_expected for copy in copies):
            groups.append(CopyGroup(original, copies, has_classes))
    return sorted(groups, key=lambda group: not group.has_conflict)


def _is_unlabelled(entry: CheckedCase) -> bool:
    return entry.case.class_labels is None and entry.case.mask is None


def _copies(
    original: CheckedCase, others: Sequence[CheckedCase], has_classes: bool
) -> Iterator[Copy]:
    digests = {original.stats.digest}
    for entry in others:
        is_exact = entry.stats.digest in digests
        digests.add(entry.stats.digest)
        is_expected = entry.case.identity == original.case.identity and not is_exact
        classes_conflict = has_classes and _classes_conflict(original, entry)
        # A structure may well begin between two neighbouring slices of a patient.
        masks_conflict = not is_expected and _masks_conflict(original, entry)
        yield Copy(entry, is_exact, is_expected, classes_conflict, masks_conflict)


def _classes_conflict(first: CheckedCase, second: CheckedCase) -> bool:
    pair = [first.case, second.case]
    return any({*column} == {0, 1} for column in Classes.of(pair).truth(pair).T)


def _masks_conflict(first: CheckedCase, second: CheckedCase) -> bool:
    """Whether one mask lacks a label that the other holds, although both sources annotate it."""
    if not (first.case.mask and second.case.mask):
        return False
    known = [{*map(label_key, entry.labels.values())} for entry in (first, second)]
    held = [{*map(label_key, _mask_labels(entry))} for entry in (first, second)]
    return bool((held[0] ^ held[1]) & known[0] & known[1])


def _mask_labels(entry: CheckedCase) -> list[str]:
    return [entry.labels[value] for value in entry.stats.mask_values]


def copy_warnings(groups: Sequence[CopyGroup]) -> list[Problem]:
    return [
        Problem(copy.entry.case.images[0], "warning", _message(group, copy))
        for group in groups
        for copy in group.copies
        if copy.has_conflict or not (copy.is_exact or copy.is_expected)
    ]


def _message(group: CopyGroup, copy: Copy) -> str:
    name = pretty_path(group.original.case.images[0])
    splits = copy.entry.case.split, group.original.case.split
    leaks = all(splits) and splits[0] != splits[1]
    here, there = (
        group.labels_of(entry, in_mask=not copy.classes_conflict)
        for entry in (copy.entry, group.original)
    )
    labels, remedy = f"{here} here, but {there} there", "Correct the wrong label"
    if copy.is_exact:
        return f"has labels that conflict with those of its copy {name}: {labels}. {remedy}."
    message = f"is a near-duplicate of {name}"
    if leaks:
        message += f", in {splits[0]} and {splits[1]}, which inflates the metrics"
    if copy.has_conflict:
        return f"{message}. Their labels conflict: {labels}. {remedy}, and keep one."
    remedy = "put both in one split" if leaks else "mark both as one patient's"
    return f"{message}. Keep one, or {remedy}."


def copies_line(groups: Sequence[CopyGroup]) -> str:
    scans = sum(1 + len(group.copies) for group in groups)
    conflicts = sum(group.has_conflict for group in groups)
    line = f"{scans:,} scans in {counted(len(groups), 'group')} of duplicates or near-duplicates"
    return line + f", {conflicts:,} with conflicting labels" * bool(conflicts)
