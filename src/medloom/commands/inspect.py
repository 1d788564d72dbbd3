"""`medloom inspect`"""

import json
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from medloom.commands.configuration import data_settings
from medloom.commands.inspection_page import checked_page, write_inspection
from medloom.core.errors import MOST_LISTED, counted, listing
from medloom.core.results import Result, sides
from medloom.data.cases import Case, Discovered
from medloom.data.checks import CheckedCase, CheckedCases, check_cases, labels_of
from medloom.data.classes import Classes, classes_of
from medloom.data.discover import discover
from medloom.data.labels import label_key
from medloom.data.layouts.terms import take_terms
from medloom.data.splits import SPLITS, assign_splits, patients_in_two_splits
from medloom.data.terms import Statement
from medloom.data.text import with_reports_read
from medloom.io.files import PathLike, absolute, pretty_path
from medloom.io.model_folder import GREY

MOST_CLASSES_BY_FOLDER = 100


@dataclass(frozen=True)
class Inspection(Result):
    cases: int
    """The usable ones. A case with an error is counted nowhere but in `problems`."""
    items: list[dict[str, Any]] = field(repr=False)
    """Each image file's `path`, `shape`, `spacing`, `intensity` range and `center` of mass."""
    labels: dict[str, int]
    """The cases that hold each label."""
    splits: dict[str, int]
    """The cases in each split that the data itself names."""
    problems: list[dict[str, str]]
    """Each has a `path`, a `severity` and a `message`."""
    summary: str = field(repr=False)
    terms: int = 0
    """Those that files of terms say something about."""

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        keys = ["cases", "items", "labels", "splits", "problems"] + ["terms"] * bool(self.terms)
        return {key: getattr(self, key) for key in keys}

    def __str__(self) -> str:
        return self.summary


def inspect(
    data: PathLike | Sequence[PathLike],
    *,
    out: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
) -> Inspection:
    """Read every scan and mask in `data`, and say what is there and what is wrong with it.

    `out` gets an HTML page of that, with a contact sheet of the scans under their masks.
    """
    page = None if out is None else checked_page(absolute(out))
    settings = data_settings(data, set)
    statements, of_scans = take_terms(settings)
    found = (
        with_reports_read(discover(of_scans))
        if of_scans.sources or not statements
        else Discovered()
    )
    checked = check_cases(found.cases, cached=False)
    cases = checked.cases
    checked.problems[:0] = found.problems
    checked.problems += patients_in_two_splits([case.case for case in cases])
    checked.problems.sort(key=lambda problem: problem.severity)

    holding = Counter(
        label_key(case.labels[value]) for case in cases for value in case.stats.mask_values
    )
    names = labels_of(cases).values()
    classes = _class_counts([case.case for case in cases])
    labels = {name: holding[label_key(name)] for name in names} or classes
    lines = {"cases": _overview(cases, labels), **(_ranges(cases) if cases else {})}
    command = _next_command(checked, labels, statements, _flags(settings.sources, set or {}))
    summary = _summary(checked, lines, labels, statements, command)
    if page:
        facts = {name.capitalize(): text for name, text in lines.items()}
        write_inspection(page, settings.sources, checked, facts, labels, command)
        summary += f"\nPage: {pretty_path(page)}"
    return Inspection(
        cases=len(cases),
        items=[
            {key: getattr(item, key) for key in item.__slots__}
            for case in cases
            for item in case.stats.items
        ],
        labels=labels,
        splits=_split_sizes([case.case.split for case in cases]),
        problems=[
            {"path": str(problem.path), "severity": problem.severity, "message": str(problem)}
            for problem in checked.problems
        ],
        summary=summary,
        terms=len({own.term for own in statements}),
    )


def _split_sizes(splits: Sequence[str | None]) -> dict[str, int]:
    return {name: splits.count(name) for name in SPLITS if name in splits}


def _flags(sources: Sequence[str], settings: Mapping[str, Any]) -> str:
    words = [word for source in sources for word in ("--data", pretty_path(absolute(source)))]
    for key, value in settings.items():
        words += [
            "--set",
            f"{key}={value if isinstance(value, str) else json.dumps(value, default=str)}",
        ]
    return shlex.join(words)


def _overview(cases: Sequence[CheckedCase], labels: Mapping[str, int]) -> str:
    masks = sum(case.case.mask is not None for case in cases)
    labelled = (
        sum(case.case.class_labels is not None for case in cases) if labels and not masks else 0
    )
    reports = sum(case.case.report is not None for case in cases)
    patients = len({case.case.patient_key for case in cases})
    return (
        f"{counted(len(cases), 'usable case')} of {counted(patients, 'patient')}, "
        + (f"{labelled:,} with a label" if labelled else f"{masks:,} with a mask")
        + (f", {reports:,} with a report" if reports else "")
    )


def _summary(
    checked: CheckedCases,
    facts: Mapping[str, str],
    labels: Mapping[str, int],
    statements: Sequence[Statement],
    command: str,
) -> str:
    cases, lines = checked.cases, [facts["cases"]]
    if statements:
        kinds = Counter(f"{own.kind}s" for own in statements)
        terms = counted(len({own.term for own in statements}), "term")
        lines = [f"{terms}, with {_counts(kinds)}", *(lines if cases else ())]
    lines += (f"  {name:<11}{text}" for name, text in facts.items() if name != "cases")
    if labels:
        lines += [
            "Labels",
            *(
                f"  {name}: in {counted(count, 'case')} ({count / len(cases):.0%})"
                for name, count in labels.items()
            ),
        ]
    for severity in ("error", "warning"):
        if problems := [
            str(problem) for problem in checked.problems if problem.severity == severity
        ]:
            lines += [counted(len(problems), severity), listing(problems)]
    if not checked.problems:
        lines.append("No problems found")
    if len(checked.problems) > MOST_LISTED:
        lines.append("--json lists every problem.")
    if command:
        is_blocked = any(problem.severity == "error" for problem in checked.problems)
        lines.append(f"{'Once the errors are mended' if is_blocked else 'Next'}: {command}")
    return "\n".join(lines)


def _next_command(
    checked: CheckedCases, labels: Mapping[str, int], statements: Sequence[Statement], flags: str
) -> str:
    if not (checked.cases or statements):
        return ""
    recipe = "sat-knowledge-small" if statements else _recipe_for(checked.cases, bool(labels))
    return f"medloom train {recipe} {flags} --out runs/first --minutes 10"


def _recipe_for(cases: Sequence[CheckedCase], labelled: bool) -> str:
    is_2d = 2 * sum(own.case.dimensions == 2 for own in cases) > len(cases)
    if is_2d and any(own.case.report is not None for own in cases):
        return "ace-lora-small"
    if any(own.case.source.data_set for own in cases):
        return "sat-small"
    if any(own.stats.mask_digest for own in cases):
        return "segment-small"
    return "classify-small" if labelled else "byol-small" if is_2d else "hyspark-small"


def _ranges(cases: Sequence[CheckedCase]) -> dict[str, str]:
    def spread(rows: Sequence[Sequence[float]]) -> str:
        low, median, high = map(sides, np.quantile(rows, (0, 0.5, 1), axis=0).tolist())
        return median if low == high else f"median {median}, from {low} to {high}"

    volumes, images = ([case for case in cases if case.case.dimensions == n] for n in (3, 2))
    lines = {}
    if volumes:
        kinds = Counter("+".join(case.stats.modalities) for case in volumes)
        guessed = any(case.stats.modalities != case.case.modalities for case in volumes)
        lines["modality"] = _counts(kinds) + (" (judged by the values)" if guessed else "")
        lines["shape"] = spread([case.stats.shape for case in volumes])
        lines["spacing"] = spread([case.stats.spacing_mm for case in volumes]) + " mm"
    if images:
        kinds = Counter("grey" if case.stats.modalities == GREY else "colour" for case in images)
        lines["images"] = _counts(kinds)
        lines["pixels"] = spread([case.stats.shape[:2] for case in images])
    intensities = np.array([item.intensity for case in cases for item in case.stats.items])
    splits = _split_sizes([case.split for case in assign_splits([case.case for case in cases])])
    given = any(case.case.split for case in cases)
    are_named = not all(own.case.patient.endswith(own.case.name) for own in cases)
    if len({case.case.patient_key for case in cases}) == len(cases) > 1 and not are_named:
        lines["patients"] = "one for each scan; if some share one, say so in a `patient` column"
    return lines | {
        "intensity": f"{intensities.min():,.7g} to {intensities.max():,.7g}",
        "splits": _counts(splits)
        + ("" if given else " (none are given; training divides the patients so)"),
    }


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def _class_counts(cases: Sequence[Case]) -> dict[str, int]:
    names = Classes.of(cases).names
    holding = Counter(label_key(name) for case in cases for name in classes_of(case))
    counts = [holding[label_key(name)] for name in names]
    # One folder for all the scans names no classes, and very many are patients.
    by_folder = all(case.source.path.is_dir() for case in cases)
    if by_folder and (
        len(counts) == 1 or len(counts) == sum(counts) > 2 or len(counts) > MOST_CLASSES_BY_FOLDER
    ):
        return {}
    return dict(zip(names, counts, strict=True))
