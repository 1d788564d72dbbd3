"""Validates every case and collects its statistics before any long computation starts."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from medloom.core import ranks
from medloom.core.console import map_in_threads, warn
from medloom.core.errors import UserError, counted, listing
from medloom.data.cache import (
    CHECKSUM_BYTES,
    READER_THREADS,
    check_cache,
    checksum_matches,
    entry_path,
    file_states,
    writing_with_checksum,
)
from medloom.data.cases import Case, Problem
from medloom.data.channel_grids import RESAMPLED
from medloom.data.labels import Labels, merge_labels
from medloom.data.masks import Nesting, nested_labels, with_one_note_for_masks
from medloom.data.reading import is_nearly_black
from medloom.data.signatures import SIGNATURE_REVISION
from medloom.data.stats import CaseStats, case_stats
from medloom.io.files import UnusableFile, pretty_path
from medloom.io.formats.dicom.suv import SUV
from medloom.io.volume import Grid


@dataclass(frozen=True, slots=True)
class CheckedCase:
    case: Case
    """If the case has a mask, the labels of its source are always named."""
    stats: CaseStats

    @property
    def labels(self) -> Labels:
        return self.case.source.labels or {}

    def grid(self, slice_axis: int | None) -> Grid:
        """Returns the grid that preprocessing starts from, without reading the scan."""
        stats, orientation = self.stats, self.case.orientation
        if slice_axis is None or (stored := stats.stored_grid) is None:
            return Grid(stats.shape, np.diag([*stats.spacing_mm, 1]))
        reoriented = stored.blank().reoriented(orientation)
        return reoriented.with_slices_along(slice_axis, orientation).grid


def labels_of(cases: Sequence[CheckedCase]) -> Labels:
    """Returns the labels of all the cases' sources, merged by name."""
    return merge_labels({id(checked.case.source): checked.labels for checked in cases}.values())


def nesting_in(cases: Sequence[CheckedCase], labels: Labels) -> Nesting:
    if not any(checked.stats.overlaps for checked in cases):
        return {}
    sets = (
        [checked.labels[value] for value in values]
        for checked in cases
        for values in checked.stats.label_sets or zip(checked.stats.mask_values)
    )
    return nested_labels(sets, labels)


@dataclass
class CheckedCases:
    cases: list[CheckedCase] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


_STATS_ADAPTER = TypeAdapter(CaseStats)


def check_cases(cases: Sequence[Case], cached: bool = True) -> CheckedCases:
    def check(case: Case) -> CaseStats | Problem:
        try:
            return _cached_stats(case) if cached else case_stats(case)
        except UnusableFile as error:
            return Problem.of(error)

    if cached:
        check_cache()
    result = CheckedCases()
    outcomes = ranks.distribute(
        lambda shard: map_in_threads("Checking", check, shard, READER_THREADS), cases
    )
    for case, stats in zip(cases, outcomes, strict=True):
        if isinstance(stats, Problem):
            result.problems.append(stats)
        else:
            result.cases.append(CheckedCase(case, stats))
            result.problems += stats.warnings
    result.problems = _with_one_resampling_warning(result.problems)
    result.problems = with_one_note_for_masks(result.problems, cases)
    result.problems += _masks_among_scans(result.cases)
    result.problems += _mixed_binary_masks(result.cases)
    result.problems += _mixed_bit_depths(result.cases)
    result.problems += _mixed_pet_units(result.cases)
    result.cases = _name_undeclared_labels(result.cases)
    result.problems += _duplicates(result.cases)
    return result


def stop_at_errors(problems: Sequence[Problem], consequence: str) -> None:
    """Prints the warnings, and raises one error that lists every unusable file."""
    if warnings := [str(problem) for problem in problems if problem.severity == "warning"]:
        several = f"{len(warnings)} things to check\n{listing(warnings)}"
        warn(warnings[0] if len(warnings) == 1 else several)
    errors = [str(problem) for problem in problems if problem.severity == "error"]
    if errors:
        several = f"{counted(len(errors), 'file')} cannot be used\n{listing(errors)}"
        raise UserError(f"{errors[0] if len(errors) == 1 else several}\n{consequence}")


def _cached_stats(case: Case) -> CaseStats:
    if (states := file_states(case)) is None:
        return case_stats(case)  # the reader will report what is wrong
    key: list[object] = [states, case.modalities, case.source.labels, case.source.ignore]
    key += [SIGNATURE_REVISION, case.dicom_intensities]
    key += [case.source.regions, case.orientation, repr(case.pieces), repr(case.structures)]
    path = entry_path("surveys", json.dumps(key))
    if checksum_matches(path):
        with suppress(OSError, ValueError):
            return _STATS_ADAPTER.validate_json(path.read_bytes()[:-CHECKSUM_BYTES])
    stats = case_stats(case)
    with writing_with_checksum(path) as temporary:
        temporary.write_bytes(_STATS_ADAPTER.dump_json(stats))
    return stats


def _name_undeclared_labels(cases: list[CheckedCase]) -> list[CheckedCase]:
    """Gives a source without label names the values in its masks, named "1", "2", ..."""
    values: dict[Path, set[int]] = defaultdict(set)
    if not any(checked.case.mask and not checked.labels for checked in cases):
        return cases
    sources = {c.case.source.path: c.case.source for c in cases if not c.labels}
    for checked in cases:
        values[checked.case.source.path].update(checked.stats.mask_values)
    for path, source in sources.items():
        sources[path] = replace(source, labels={n: str(n) for n in sorted(values[path])})
    return [
        checked
        if checked.labels
        else replace(checked, case=replace(checked.case, source=sources[checked.case.source.path]))
        for checked in cases
    ]


def _masks_among_scans(cases: Sequence[CheckedCase]) -> list[Problem]:
    suspects = [checked.case for checked in cases if checked.stats.looks_like_mask]
    message = (
        f"is taken as a scan, but has only 0 and a few other values, like a mask "
        f"({len(suspects):,} in total). If it is a mask, pair it with its scan in a table with "
        "the columns `image` and `mask`."
    )
    return [Problem(case.images[0], "warning", message) for case in suspects[:1]]


def _mixed_binary_masks(cases: Sequence[CheckedCase]) -> list[Problem]:
    unnamed = {c.stats.mask_values: c.case.mask for c in cases if not c.labels}
    if unnamed.keys() - {()} != {(1,), (255,)}:
        return []
    message = (
        "holds 255 where other masks hold 1, so they are read as two labels. "
        'If they are the same label, name it in a labels.json: {"1": "lesion"}.'
    )
    return [Problem(unnamed[(255,)] or Path(), "warning", message)]


def _mixed_bit_depths(cases: Sequence[CheckedCase]) -> list[Problem]:
    full_scales = {c.case.images[0]: c.stats.pixels.full_scale for c in cases if c.stats.pixels}
    white = max(filter(None, full_scales.values()), default=0)
    if not (dark := [path for path, scale in full_scales.items() if is_nearly_black(scale, white)]):
        return []
    message = (
        f"has no value above {full_scales[dark[0]]}, and is nearly black next to images whose "
        f"white level is {white} ({len(dark):,} in total). Save all images on the same scale, "
        "or in 8 bits."
    )
    return [Problem(dark[0], "warning", message)]


def _mixed_pet_units(cases: Sequence[CheckedCase]) -> list[Problem]:
    units = Counter(checked.stats.pet_units for checked in cases if checked.stats.pet_units)
    if len(units) < 2:
        return []
    *_, (rarest, _) = sorted(units.items(), key=lambda entry: (entry[0] != SUV, -entry[1]))
    case = next(checked.case for checked in cases if checked.stats.pet_units == rarest)
    counts = ", ".join(f"{count:,} in {name}" for name, count in units.most_common())
    message = (
        f"is in {rarest}, but the PET scans have mixed units, going by their headers or else "
        f"their values: {counts}. Convert them all to SUV."
    )
    channel = case.modalities.index("pet") if "pet" in case.modalities else 0
    return [Problem(case.images[channel % len(case.images)], "warning", message)]


def _with_one_resampling_warning(problems: Sequence[Problem]) -> list[Problem]:
    notes = [problem for problem in problems if problem.message == RESAMPLED]
    message = f"{RESAMPLED.removesuffix('.')} ({len(notes):,} in total)."
    others = [problem for problem in problems if problem.message != RESAMPLED]
    return others + [replace(note, message=message) for note in notes[:1]]


def _duplicates(cases: Sequence[CheckedCase]) -> list[Problem]:
    first: dict[str, Case] = {}
    problems = []
    for checked in cases:
        case = checked.case
        if (other := first.setdefault(checked.stats.digest, case)) is not case:
            leak = f", in {case.split} and {other.split}" if case.split != other.split else ""
            original = pretty_path(other.images[0])
            message = f"is a duplicate: the same image as {original}{leak}. Keep one."
            problems.append(Problem(case.images[0], "warning", message))
    return problems
