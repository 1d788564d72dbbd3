"""Finds the masks in a folder, pairs each with its scan, and turns named structures into labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from medloom.core.errors import counted
from medloom.data.cases import Case, Discovered, Problem, Source, Structure, modality_name
from medloom.data.labels import label_key, merge_labels
from medloom.data.layouts.paths import (
    IMAGE_FOLDERS,
    MASK_FOLDERS,
    entries_in,
    is_among_masks,
    is_prediction,
)
from medloom.io import names
from medloom.io.files import UnusableFile, pretty_path
from medloom.io.formats.segments import has_segments, referenced_series, segment_names
from medloom.io.names import SLICER, has_suffix, stem

MASK_NAMES = re.compile(r"(?:(.*)[_.-])?(mask|d?seg|segmentation|labels?|gt)", re.IGNORECASE)
NUMBERED_MASKS = re.compile(r".*[_.-](mask|seg|segmentation)[_.-]v?\d", re.IGNORECASE)
FURTHER_MASKS = re.compile(r"(.*_mask)_\d", re.IGNORECASE)
MASK_PREFIX = re.compile(r"(?:mask|seg|segmentation|label)([_-].+)", re.IGNORECASE)
BIDS_DETAILS = re.compile(r"_(desc|label|seg|space)-[a-zA-Z0-9]+")
SCAN_PREFIXES = ("volume", "image", "img", "scan")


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


def masks_among(files: Sequence[Path], root: Path, beside_series: bool = False) -> set[Path]:
    """Returns the files that are masks. If no scan would remain, they are taken as scans."""
    stems = {*map(stem, files)}
    in_folders = {path for path in files if is_among_masks(path, root)}
    by_name = {
        path
        for path in files
        if MASK_NAMES.fullmatch(name := stem(path))
        or NUMBERED_MASKS.fullmatch(name)
        or has_suffix(path, SLICER)
        or not stems.isdisjoint(_with_scan_prefixes(name))
    }
    choices = (in_folders | by_name, in_folders, by_name)
    return next((masks for masks in choices if beside_series or len(masks) < len(files)), set())


def _with_scan_prefixes(name: str) -> list[str]:
    """Returns the likely scan names for a mask name, such as `volume-7` for `segmentation-7`."""
    match = MASK_PREFIX.fullmatch(name)
    return [prefix + match[1] for prefix in SCAN_PREFIXES] if match else []


def scans_named_by(masks: Collection[Path]) -> set[str]:
    return {
        (match[1] or "") if (match := MASK_NAMES.fullmatch(name)) else name
        for name in map(stem, masks)
    }


def add_masks(
    discovered: Discovered, masks: Collection[Path], dicom_segs: Collection[Path], root: Path
) -> None:
    """Adds the masks to their cases. A DICOM SEG file refers to its series itself."""
    if not (masks or dicom_segs):
        return
    matcher = _MaskMatcher(discovered.cases, masks, root)
    label_maps: dict[int, Path] = {}
    structures, further = defaultdict(list), _further_masks(masks)
    for path in sorted({*masks, *dicom_segs}.difference(*further.values())):
        if path in dicom_segs:
            if (index := matcher.match_dicom_seg(path)) is not None:
                structures[index].append(Structure(path))
        elif (index := matcher.match_label_map(path)) is not None:
            if (other := label_maps.setdefault(index, path)) != path:
                label_maps[index] = _not_predicted(path, other, discovered.problems)
        elif match := matcher.match_structure(path):
            index, name = match
            structures[index].append(Structure(path, name))
        if index is None:
            message = (
                "seems to be a mask, but matches no scan here, or several, so it is left out. "
                "Pair it with its scan in a table with the columns `image` and `mask`."
            )
            discovered.problems.append(Problem(path, "warning", message))
    for index, case_structures in structures.items():
        discovered.cases[index] = replace(
            discovered.cases[index], mask=case_structures[0].path, structures=tuple(case_structures)
        )
    for index, path in label_maps.items():
        case = replace(discovered.cases[index], further_masks=(*further.get(path, ()),))
        discovered.cases[index] = with_mask(case, path)


def _further_masks(masks: Collection[Path]) -> dict[Path, list[Path]]:
    """Returns the files `NAME_mask_1`, `NAME_mask_2`, ... that lie beside each `NAME_mask`."""
    by_name, further = {(path.parent, stem(path)): path for path in masks}, defaultdict(list)
    for path in sorted(masks):
        match = FURTHER_MASKS.fullmatch(stem(path))
        if match and (first := by_name.get((path.parent, match[1]))):
            further[first].append(path)
    return further


def _not_predicted(mask: Path, other: Path, problems: list[Problem]) -> Path:
    """Chooses between two masks of one scan, if one of them is a corrected prediction."""
    if (is_first := is_prediction(mask)) == is_prediction(other):
        raise UnusableFile(
            mask, f"and {pretty_path(other)} are masks of one scan. Move one, or use a table."
        )
    corrected, chosen = (mask, other) if is_first else (other, mask)
    message = (
        f"is a corrected prediction, and is left out, as its scan has the mask "
        f"{pretty_path(chosen)}. Move that one away to use the correction."
    )
    problems.append(Problem(corrected, "warning", message))
    return chosen


class _MaskMatcher:
    """Finds the index in `cases` of a mask's scan, or None unless exactly one scan matches."""

    def __init__(self, cases: Sequence[Case], masks: Collection[Path], root: Path) -> None:
        self._cases, self._root = cases, root
        self._masks_in = Counter(mask.parent for mask in masks)
        self._by_path = self._index(
            lambda case: {(self._folders(case.place), n) for n in (case.name, stem(case.place))}
        )
        self._by_subject = self._index(
            lambda case: {(self._folders(case.place), _without_contrast(case.name))}
        )
        self._by_name = self._index(lambda case: {case.name})
        self._by_folder = self._index(lambda case: {case.place.parent, case.place})
        self._by_series = self._index(lambda case: {series.uid for series in case.series})

    def _index(self, keys: Callable[[Case], Collection[Hashable]]) -> dict[Hashable, list[int]]:
        index = defaultdict(list)
        for case_index, case in enumerate(self._cases):
            for key in keys(case):
                index[key].append(case_index)
        return index

    def _folders(self, path: Path) -> tuple[str, ...]:
        """Returns the parent folders that a scan and its mask have in common."""
        parts = path.parts[len(self._root.parts) : -1]
        if parts[:1] == ("derivatives",):  # BIDS, where the pipeline's name comes next
            parts = parts[2:]
        generic = IMAGE_FOLDERS, MASK_FOLDERS
        return tuple(part for part in parts if not any(kind.fullmatch(part) for kind in generic))

    def match_label_map(self, path: Path) -> int | None:
        match, folders = MASK_NAMES.fullmatch(stem(path)), self._folders(path)
        base = (match[1] or "") if match else stem(path)
        stems = (stem(path), base, *_with_scan_prefixes(stem(path)))
        candidates = [self._by_path.get((folders, name), []) for name in stems]
        if match and (siblings := self._by_folder.get(path.parent)):
            name = self._cases[siblings[0]].name
            is_match = not base or (name.startswith(base) and not name[len(base) :][:1].isalnum())
            candidates.append(siblings if is_match else [])
        elif match and not is_among_masks(path, self._root):
            candidates.append(self._by_name.get(base, []))
        # Beside `liver_ct`, `segmentations/liver` is one structure among several.
        if match or path.parent.parent not in self._by_folder:
            subject = (folders, BIDS_DETAILS.sub("", base))
            candidates += (lookup.get(subject, []) for lookup in (self._by_path, self._by_subject))
        return next((indices[0] for indices in candidates if len(indices) == 1), None)

    def match_structure(self, path: Path) -> tuple[int, str] | None:
        """Also returns the structure's name.

        The layouts are `CASE/segmentations/NAME`, `labels/CASE/NAME` and `labels/NAME/CASE`.
        """
        folder = path.parent
        if MASK_FOLDERS.fullmatch(folder.name):
            # At the top level, a single such file is more likely the mask of a missing scan.
            is_alone = folder.parent == self._root and self._masks_in[folder] == 1
            candidates = [] if is_alone else [(self._by_folder.get(folder.parent, []), stem(path))]
        elif is_among_masks(path, self._root):
            pairs = ((folder.name, stem(path)), (stem(path), folder.name))
            candidates = [
                (self._by_path.get((self._folders(folder), scan), []), name) for scan, name in pairs
            ]
        else:
            return None
        return next(((indices[0], name) for indices, name in candidates if len(indices) == 1), None)

    def match_dicom_seg(self, path: Path) -> int | None:
        sources = referenced_series(path)
        matches = [match for uid in sources for match in self._by_series.get(uid, [])]
        if len(matches) == 1:
            return matches[0]
        index = 0 if len(self._cases) == 1 else self.match_label_map(path)
        # A segmentation that names its source series cannot belong to one with another UID.
        has_uid = index is not None and any(series.uid for series in self._cases[index].series)
        return None if sources and has_uid else index


def _without_contrast(name: str) -> str | None:
    """Removes a modality or sequence suffix: `ana_T1w` becomes `ana`."""
    subject, _, last = name.rpartition("_")
    return subject if subject and modality_name(last) in ("ct", "mr", "pet") else None
