"""Which cases belong to one patient, and which must stay together because of near-duplicates."""

import re
import unicodedata
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from medloom.data.cases import Case
from medloom.data.checks import CheckedCase, check_cases
from medloom.data.duplicates import first_linked, near_duplicate_pairs
from medloom.data.layouts.paths import PATIENT_NAMES
from medloom.data.settings import DataSettings
from medloom.data.splits import assign_splits


def normalised_id(text: str) -> str:
    """Ignores case, Unicode form and spaces, and how a spreadsheet writes a number: 012 or 12.0."""
    text = "".join(unicodedata.normalize("NFKC", text).casefold().split())
    text = re.sub("[\u2010-\u2015\u2212]", "-", text)  # the dashes of word processors
    number = re.fullmatch(r"(\d+)([.,]0{1,2}|\.0+)?", text)
    return (number[1].lstrip("0") or "0") if number else text


def id_in_name(name: str) -> str | None:
    """Returns the id in a name such as `patient012_frame01`. Other names identify nobody."""
    match = PATIENT_NAMES.search(name)
    return match[0] if match else None


def identified(case: Case, settings: DataSettings) -> Case:
    """Completes what a layout has found out about the case's patient."""
    declared = case.patient_id or id_in_name(case.patient)
    return replace(
        case,
        patient_id=declared and normalised_id(declared),
        has_local_id=settings.patient_ids == "per-source",
        group=(case.source.path, case.patient) if settings.split_version == 1 else None,
    )


def split_cases(cases: Sequence[Case], settings: DataSettings, with_masks: bool) -> list[Case]:
    """Gives every case a split. The scans are read only if some case has none yet."""
    if settings.split_version > 1 and not all(case.split for case in cases):
        cases = read_and_group(cases, with_masks)
    return assign_splits(cases)


def read_and_group(cases: Sequence[Case], with_masks: bool = True) -> list[Case]:
    """Groups the cases. A scan that cannot be read is reported later, if it is used."""
    # The cache then holds what the caller's own check will ask for.
    checked = check_cases(cases if with_masks else [replace(case, mask=None) for case in cases])
    return _grouped(cases, {entry.case.scan_key: entry.stats.signature for entry in checked.cases})


def with_groups(checked: Sequence[CheckedCase]) -> list[CheckedCase]:
    """Gives one `patient_key` to the patients who are linked by near-duplicate scans."""
    signatures = {entry.case.scan_key: entry.stats.signature for entry in checked}
    cases = _grouped([entry.case for entry in checked], signatures)
    return [replace(entry, case=case) for entry, case in zip(checked, cases, strict=True)]


def _grouped(cases: Sequence[Case], signatures: Mapping[tuple[str, ...], bytes]) -> list[Case]:
    patients: dict[Hashable, int] = {}
    numbers = [patients.setdefault(case.identity, len(patients)) for case in cases]
    readable = [index for index, case in enumerate(cases) if case.scan_key in signatures]
    pairs = near_duplicate_pairs([signatures[cases[index].scan_key] for index in readable])
    links = ((numbers[readable[a]], numbers[readable[b]]) for a, b in pairs)
    identities, first = [*patients], first_linked(len(patients), links)
    return [
        replace(case, group=identities[first[number]])
        for case, number in zip(cases, numbers, strict=True)
    ]
