"""Masks that are known by name: a file for each structure, or a file of named segments."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from medloom.core.errors import counted
from medloom.data.cases import Case, Discovered, Problem, Source, Structure
from medloom.data.labels import label_key, merge_labels
from medloom.io import names
from medloom.io.files import UnusableFile, pretty_path
from medloom.io.formats.segments import holds_segments, segment_names


def with_mask(case: Case, mask: Path | None) -> Case:
    """`mask` is a label map, a file of segments, or a folder of structures."""
    structures: list[Structure] = []
    if mask and mask.is_dir():
        for path in sorted(own for own in mask.iterdir() if not names.is_litter(own.name)):
            if holds_segments(path):
                structures.append(Structure(path))
            elif names.is_volume(path) or names.is_2d_image(path):
                structures.append(Structure(path, names.stem(path)))
        if not structures:
            raise UnusableFile(
                mask, "holds no masks. Give a file, or a folder with one a structure."
            )
    elif mask and holds_segments(mask):
        structures.append(Structure(mask))
    return replace(case, mask=mask, structures=tuple(structures))


def names_in(structure: Structure) -> list[str]:
    # `predict --separate` writes %XX for what a file's name cannot hold.
    return [unquote(structure.name)] if structure.name else segment_names(structure.path)


def with_structures_as_labels(found: Discovered) -> Discovered:
    """A case has the labels that its files name. Any other is unknown there, not absent."""
    held: dict[int, set[str]] = {}
    spellings: dict[str, str] = {}
    result = Discovered(problems=[*found.problems])
    for case in found.cases:
        if case.structures:
            case = replace(case, structures=tuple(filter(_is_mask, case.structures)))
            try:
                own = _names_of(case, result.problems)
            except UnusableFile as error:
                result.problems.append(Problem.of(error))
                continue
            spellings = own | spellings
            held[len(result.cases)] = {*own}
            case = case if own else replace(case, mask=None, structures=())
        result.cases.append(case)
    sources: dict[frozenset[str], Source] = {}
    for index, keys in held.items():
        case = result.cases[index]
        if (key := frozenset(keys)) not in sources:
            numbered = dict(enumerate((spellings[own] for own in sorted(spellings)), start=1))
            labels = merge_labels([case.source.labels or {}, numbered]).items()
            own_labels = {value: name for value, name in labels if label_key(name) in keys}
            sources[key] = replace(case.source, labels=own_labels, regions=None, ignore=None)
        result.cases[index] = replace(case, source=sources[key])
    if lacking := [index for index, keys in held.items() if 0 < len(keys) < len(spellings)]:
        case, absent = result.cases[lacking[0]], min(spellings.keys() - held[lacking[0]])
        message = (
            f"has no mask of {spellings[absent]}. In {counted(len(lacking), 'case')}, such a "
            "structure is neither taught nor scored; an empty mask says that it is absent."
        )
        result.problems.append(Problem(case.mask or case.place, "warning", message))
    return result


def _is_mask(structure: Structure) -> bool:
    return not (structure.name or "").endswith(".probability")


def _names_of(case: Case, problems: list[Problem]) -> dict[str, str]:
    """By their keys; none where two files disagree on what one name is."""
    listed = [
        (own.path, name)
        for own in case.structures
        for name in {label_key(name): name for name in names_in(own)}.values()
    ]
    for key, times in Counter(label_key(name) for _, name in listed).items():
        if times > 1:
            first, second, *_ = (path for path, name in listed if label_key(name) == key)
            message = (
                f"and {pretty_path(second)} both mark {key} in one scan, whose masks are left out. "
                "Move one, or name the other in a table."
            )
            problems.append(Problem(first, "warning", message))
            return {}
    return {label_key(name): name for _, name in listed}
