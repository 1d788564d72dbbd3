"""One look at every case before the long work: is it usable, and what is it like?"""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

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
from medloom.data.labels import Labels, merge_labels
from medloom.data.overlaps import Nesting, nested_labels
from medloom.data.reading import is_nearly_black
from medloom.data.stats import CaseStats, case_stats
from medloom.io.files import UnusableFile, pretty_path


@dataclass(frozen=True, slots=True)
class CheckedCase:
    case: Case
    """If it has a mask, its source's labels are named."""
    stats: CaseStats

    @property
    def labels(self) -> Labels:
        return self.case.source.labels or {}


def labels_of(cases: Sequence[CheckedCase]) -> Labels:
    """Those of all their sources, one for each name."""
    return merge_labels({id(own.case.source): own.labels for own in cases}.values())


def nesting_in(cases: Sequence[CheckedCase], labels: Labels) -> Nesting:
    if not any(own.stats.overlaps for own in cases):
        return {}
    sets = (
        [own.labels[value] for value in values]
        for own in cases
        for values in own.stats.label_sets or zip(own.stats.mask_values)
    )
    return nested_labels(sets, labels)


@dataclass
class CheckedCases:
    cases: list[CheckedCase] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


_FACTS = TypeAdapter(CaseStats)


def check_cases(cases: Sequence[Case], cached: bool = True) -> CheckedCases:
    def look(case: Case) -> CaseStats | Problem:
        try:
            return _cached_facts(case) if cached else case_stats(case)
        except UnusableFile as error:
            return Problem.of(error)

    if cached:
        check_cache()
    result = CheckedCases()
    seen = ranks.distribute(
        lambda own: map_in_threads("Checking", look, own, READER_THREADS), cases
    )
    for case, facts in zip(cases, seen, strict=True):
        if isinstance(facts, Problem):
            result.problems.append(facts)
        else:
            result.cases.append(CheckedCase(case, facts))
            result.problems += facts.warnings
    result.problems += _masks_among_scans(result.cases)
    result.problems += _mixed_binary_masks(result.cases)
    result.problems += _mixed_depths(result.cases)
    result.cases = _name_undeclared_labels(result.cases)
    result.problems += _duplicates(result.cases)
    return result


def stop_at_errors(problems: Sequence[Problem], consequence: str) -> None:
    """Print the warnings, and raise every error at once."""
    if warnings := [str(problem) for problem in problems if problem.severity == "warning"]:
        warn(
            warnings[0]
            if len(warnings) == 1
            else f"{len(warnings)} things to check\n{listing(warnings)}"
        )
    errors = [str(problem) for problem in problems if problem.severity == "error"]
    if len(errors) == 1:
        raise UserError(f"{errors[0]}\n{consequence}")
    if errors:
        raise UserError(
            f"{counted(len(errors), 'file')} cannot be used\n{listing(errors)}\n{consequence}"
        )


def _cached_facts(case: Case) -> CaseStats:
    if (states := file_states(case)) is None:
        return case_stats(case)  # whose reader says what is wrong
    key: list[object] = [states, case.modalities, case.source.labels, case.source.ignore]
    key += [case.source.regions, case.orientation, repr(case.pieces), repr(case.structures)]
    path = entry_path("surveys", json.dumps(key))
    if checksum_matches(path):
        with suppress(OSError, ValueError):
            return _FACTS.validate_json(path.read_bytes()[:-CHECKSUM_BYTES])
    facts = case_stats(case)
    with writing_with_checksum(path) as partial:
        partial.write_bytes(_FACTS.dump_json(facts))
    return facts


def _name_undeclared_labels(cases: list[CheckedCase]) -> list[CheckedCase]:
    """A source that names no labels has those that its masks hold, called "1", "2", ..."""
    values: dict[Path, set[int]] = defaultdict(set)
    if not any(own.case.mask and not own.labels for own in cases):
        return cases
    sources = {own.case.source.path: own.case.source for own in cases if not own.labels}
    for checked in cases:
        values[checked.case.source.path].update(checked.stats.mask_values)
    for path, source in sources.items():
        sources[path] = replace(source, labels={own: str(own) for own in sorted(values[path])})
    return [
        checked
        if checked.labels
        else replace(checked, case=replace(checked.case, source=sources[checked.case.source.path]))
        for checked in cases
    ]


def _masks_among_scans(cases: Sequence[CheckedCase]) -> list[Problem]:
    odd = [own.case for own in cases if own.stats.looks_like_mask]
    message = (
        f"is taken as a scan, but has 0 and few other values, like a mask ({len(odd):,} such in "
        "all). If it is one, pair it with its scan in a table of `image` and `mask`."
    )
    return [Problem(own.images[0], "warning", message) for own in odd[:1]]


def _mixed_binary_masks(cases: Sequence[CheckedCase]) -> list[Problem]:
    unnamed = {own.stats.mask_values: own.case.mask for own in cases if not own.labels}
    if unnamed.keys() - {()} != {(1,), (255,)}:
        return []
    message = (
        "holds 255 where other masks hold 1, and those are read as two labels. "
        'If they are one, name it in a labels.json: {"1": "lesion"}.'
    )
    return [Problem(unnamed[(255,)] or Path(), "warning", message)]


def _mixed_depths(cases: Sequence[CheckedCase]) -> list[Problem]:
    whites = {own.case.images[0]: own.stats.pixels.full_scale for own in cases if own.stats.pixels}
    white = max(filter(None, whites.values()), default=0)
    dark = [path for path, own in whites.items() if is_nearly_black(own, white)]
    return [
        Problem(
            path,
            "warning",
            f"has no value above {whites[path]}, and is nearly black beside images whose white is "
            f"{white} ({len(dark):,} such in all). Save all on one scale, or in 8 bits.",
        )
        for path in dark[:1]
    ]


def _duplicates(cases: Sequence[CheckedCase]) -> list[Problem]:
    first: dict[str, Case] = {}
    problems = []
    for checked in cases:
        case = checked.case
        if (other := first.setdefault(checked.stats.digest, case)) is not case:
            leak = f", in {case.split} and {other.split}" if case.split != other.split else ""
            message = (
                f"is a duplicate: the same image as {pretty_path(other.images[0])}{leak}. Keep one."
            )
            problems.append(Problem(case.images[0], "warning", message))
    return problems
