"""The text that `inspect` prints: counts, ranges, problems, and the command to try next."""

import json
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from medloom.core.errors import MAX_LISTED, counted, listing
from medloom.core.results import format_size
from medloom.data.cases import Case
from medloom.data.checks import CheckedCase, CheckedCases
from medloom.data.labels import Classes, classes_of, label_key
from medloom.data.patients import with_groups
from medloom.data.settings import DataSettings
from medloom.data.splits import SPLITS, assign_splits
from medloom.data.terms import Statement
from medloom.io.files import absolute, pretty_path
from medloom.io.model_folder import GREY

MAX_CLASS_FOLDERS = 100


def split_sizes(splits: Sequence[str | None]) -> dict[str, int]:
    return {name: splits.count(name) for name in SPLITS if name in splits}


def data_flags(sources: Sequence[str], settings: Mapping[str, Any]) -> str:
    words = [word for source in sources for word in ("--data", pretty_path(absolute(source)))]
    for key, value in settings.items():
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        words += ["--set", f"{key}={text}"]
    return shlex.join(words)


def overview(cases: Sequence[CheckedCase], labels: Mapping[str, int]) -> str:
    masks = sum(case.case.mask is not None for case in cases)
    labelled = sum(case.case.class_labels is not None for case in cases)
    is_classified = labelled and labels and not masks
    reports = sum(case.case.report is not None for case in cases)
    patients = len({case.case.patient_key for case in cases})
    return (
        f"{counted(len(cases), 'usable case')} of {counted(patients, 'patient')}, "
        + (f"{labelled:,} with a label" if is_classified else f"{masks:,} with a mask")
        + (f", {reports:,} with a report" if reports else "")
    )


def summary_text(
    checked: CheckedCases,
    facts: Mapping[str, str],
    labels: Mapping[str, int],
    statements: Sequence[Statement],
    command: str,
) -> str:
    cases, lines = checked.cases, [facts["cases"]]
    if statements:
        kinds = Counter(f"{statement.kind}s" for statement in statements)
        terms = counted(len({statement.term for statement in statements}), "term")
        lines = [f"{terms}, with {_counts(kinds)}", *(lines if cases else ())]
    lines += (f"  {name:<11}{text}" for name, text in facts.items() if name != "cases")
    if labels:
        lines.append("Labels")
    for name, count in labels.items():
        lines.append(f"  {name}: in {counted(count, 'case')} ({count / len(cases):.0%})")
    for severity in ("error", "warning"):
        problems = [str(problem) for problem in checked.problems if problem.severity == severity]
        if problems:
            lines += [counted(len(problems), severity), listing(problems)]
    if not checked.problems:
        lines.append("No problems found")
    if len(checked.problems) > MAX_LISTED:
        lines.append("--json lists every problem.")
    if command:
        is_blocked = any(problem.severity == "error" for problem in checked.problems)
        lines.append(f"{'Once the errors are fixed' if is_blocked else 'Next'}: {command}")
    return "\n".join(lines)


def next_command(
    checked: CheckedCases, labels: Mapping[str, int], statements: Sequence[Statement], flags: str
) -> str:
    if not (checked.cases or statements):
        return ""
    recipe = "sat-knowledge-small" if statements else _recipe_for(checked.cases, bool(labels))
    return f"medloom train {recipe} {flags} --out runs/first --minutes 10"


def _recipe_for(cases: Sequence[CheckedCase], labelled: bool) -> str:
    is_2d = 2 * sum(case.case.dimensions == 2 for case in cases) > len(cases)
    if is_2d and any(case.case.report is not None for case in cases):
        return "ace-lora-small"
    if any(case.case.source.data_set for case in cases):
        return "sat-small"
    if any(case.stats.mask_digest for case in cases):
        return "segment-small"
    return "classify-small" if labelled else "byol-small" if is_2d else "hyspark-small"


def ranges(cases: Sequence[CheckedCase], settings: DataSettings) -> dict[str, str]:
    def spread(rows: Sequence[Sequence[float]]) -> str:
        low, median, high = map(format_size, np.quantile(rows, (0, 0.5, 1), axis=0).tolist())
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
    grouped = with_groups(cases) if settings.split_version > 1 else cases
    splits = split_sizes([case.split for case in assign_splits([case.case for case in grouped])])
    has_splits = any(case.case.split for case in cases)
    has_patient_ids = any(
        entry.case.patient_id or not entry.case.patient.endswith(entry.case.name) for entry in cases
    )
    if len({case.case.patient_key for case in cases}) == len(cases) > 1 and not has_patient_ids:
        lines["patients"] = "one for each scan; if some share one, say so in a `patient` column"
    return lines | {
        "intensity": f"{intensities.min():,.7g} to {intensities.max():,.7g}",
        "splits": _counts(splits)
        + ("" if has_splits else " (none are given; training divides the patients so)"),
    }


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def class_counts(cases: Sequence[Case]) -> dict[str, int]:
    names = Classes.of(cases).names
    case_counts = Counter(label_key(name) for case in cases for name in classes_of(case))
    counts = [case_counts[label_key(name)] for name in names]
    # A single folder does not name a class, and a large number of folders are patients.
    by_folder = all(case.source.path.is_dir() for case in cases)
    if by_folder and (
        len(counts) == 1 or len(counts) == sum(counts) > 2 or len(counts) > MAX_CLASS_FOLDERS
    ):
        return {}
    return dict(zip(names, counts, strict=True))
