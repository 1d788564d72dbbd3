"""Gives a case its mask, and turns named structures into labels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from medloom.core.errors import counted
from medloom.data.cases import Case, Discovered, Problem, Source, Structure
from medloom.data.labels import label_key, merge_labels
from medloom.data.layouts.paths import entries_in
from medloom.io import names
from medloom.io.files import UnusableFile, pretty_path
from medloom.io.formats.segments import has_segments, segment_names


def with_mask(case: Case, mask: Path | None) -> Case:
    """`mask` is a label map, a file of segments, or a folder of structures."""
    structures: list[Structure] = []
    if mask and mask.is_dir():
        for path in entries_in(mask):
            if has_segments(path):
                structures.append(Structure(path))
            elif names.is_volume(path) or names.is_2d_image(path):
                structures.append(Structure(path, names.stem(path)))
        if not structures:
            raise UnusableFile(
                mask, "holds no masks. Give a file, or a folder with one file per structure."
            )
    elif mask and has_segments(mask):
        structures.append(Structure(mask))
    return replace(case, mask=mask, structures=tuple(structures))


def with_masks(case: Case, masks: Sequence[Path]) -> Case:
    """Gives the case the union of several label maps, or the segments of several files."""
    if all(map(has_segments, masks)):
        return replace(case, mask=masks[0], structures=tuple(map(Structure, masks)))
    return with_mask(replace(case, further_masks=tuple(masks[1:])), masks[0])


def structure_names(structure: Structure) -> list[str]:
    # `predict --separate` percent-encodes characters that a file name cannot hold.
    return [unquote(structure.name)] if structure.name else segment_names(structure.path)


def with_structures_as_labels(discovered: Discovered) -> Discovered:
    """Gives each case the labels that its files name. Other labels are unknown, not absent."""
    case_keys: dict[int, set[str]] = {}
    spellings: dict[str, str] = {}
    result = Discovered(problems=[*discovered.problems])
    for case in discovered.cases:
        if case.structures:
            case = replace(case, structures=tuple(filter(_is_mask, case.structures)))
            try:
                case_names = _names_by_key(case, result.problems)
            except UnusableFile as error:
                result.problems.append(Problem.of(error))
                continue
            spellings = case_names | spellings
            case_keys[len(result.cases)] = {*case_names}
            case = case if case_names else replace(case, mask=None, structures=())
        result.cases.append(case)
    sources: dict[frozenset[str], Source] = {}
    for index, keys in case_keys.items():
        case = result.cases[index]
        if (key := frozenset(keys)) not in sources:
            numbered = dict(enumerate(map(spellings.__getitem__, sorted(spellings)), start=1))
            labels = merge_labels([case.source.labels or {}, numbered]).items()
            case_labels = {value: name for value, name in labels if label_key(name) in keys}
            sources[key] = replace(case.source, labels=case_labels, regions=None, ignore=None)
        result.cases[index] = replace(case, source=sources[key])
    if incomplete := [index for index, keys in case_keys.items() if 0 < len(keys) < len(spellings)]:
        case = result.cases[incomplete[0]]
        missing = min(spellings.keys() - case_keys[incomplete[0]])
        message = (
            f"has no mask of {spellings[missing]}. In {counted(len(incomplete), 'case')}, "
            "a structure without a mask is left out of the loss and the metrics. "
            "Add an empty mask to mark it as absent."
        )
        result.problems.append(Problem(case.mask or case.place, "warning", message))
    return result


def _is_mask(structure: Structure) -> bool:
    return not (structure.name or "").endswith(".probability")


def _names_by_key(case: Case, problems: list[Problem]) -> dict[str, str]:
    """Returns the case's structure names by key, or none if two files use the same name."""
    listed = [
        (structure.path, name)
        for structure in case.structures
        for name in {label_key(name): name for name in structure_names(structure)}.values()
    ]
    if case.structures and not listed:
        message = "has no closed contour, so its scan is left without a mask."
        problems.append(Problem(case.structures[0].path, "warning", message))
    for key, count in Counter(label_key(name) for _, name in listed).items():
        if count > 1:
            first, second, *_ = (path for path, name in listed if label_key(name) == key)
            message = (
                f"and {pretty_path(second)} both mark {key} in one scan, whose masks are left out. "
                "Move one, or name the other in a table."
            )
            problems.append(Problem(first, "warning", message))
            return {}
    return {label_key(name): name for _, name in listed}
