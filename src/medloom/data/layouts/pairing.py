"""Pairs the masks in a folder with their scans, by their names and never by their order."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from medloom.data.cases import Case, Discovered, Problem, Structure, named_modality
from medloom.data.layouts.contents import left_out
from medloom.data.layouts.mask_files import (
    MASK_NAMES,
    masks_by_name,
    recurring_names,
    shortened,
    with_scan_prefixes,
)
from medloom.data.layouts.masks import with_mask
from medloom.data.layouts.paths import (
    IMAGE_FOLDERS,
    MASK_FOLDERS,
    is_among_masks,
    is_prediction,
    split_of_folder,
)
from medloom.data.layouts.pattern import pairing_patterns
from medloom.data.layouts.words import names_masks, names_scans, specific_words, split_in, words_of
from medloom.io.files import UnusableFile, pretty_path
from medloom.io.formats.segments import referenced_frames, referenced_series
from medloom.io.names import stem

FURTHER_MASKS = re.compile(r"(.*_mask)_\d", re.IGNORECASE)
BIDS_DETAILS = re.compile(r"_(desc|hemi|label|seg|space)-[a-zA-Z0-9]+")
BIDS_STRUCTURE = re.compile(r"_label-([a-zA-Z0-9]+)(?:_.*)?_(?:mask|seg)$")
BIDS_SIDES = {"_hemi-L_": "left ", "_hemi-R_": "right "}
_COUNTING = re.compile(r"\d+(st|nd|rd|th)?")


class Match(NamedTuple):
    case: int
    """The index of the scan's case."""
    variant: str = ""
    """What sets the mask apart from other masks of its scan, such as `liver` or `2ndHO`."""
    is_structure: bool = False
    """Whether the variant names a structure even if the scan has no other mask."""


def add_masks(
    discovered: Discovered, masks: Collection[Path], dicom_segs: Collection[Path], root: Path
) -> None:
    """Adds the masks to their cases. A DICOM SEG file refers to its series itself."""
    if not (masks or dicom_segs):
        return
    cases, further = discovered.cases, _further_masks(masks)
    matcher = _MaskMatcher(cases, masks, root)
    files = sorted({*masks}.difference(*further.values()))
    matches = {path: match for path in files if (match := matcher.match(path))}
    unmatched = [path for path in files if path not in matches]
    matches |= matcher.match_by_number(unmatched, {match.case for match in matches.values()})
    unmatched = [path for path in unmatched if path not in matches]
    _refuse_field_of_view_masks(matches, unmatched, cases, root)
    matches = _with_variants_resolved(matches, discovered, root)
    label_maps: dict[int, Path] = {}
    structures = defaultdict(list)
    for path in sorted(dicom_segs):
        if (series := matcher.match_dicom_seg(path)) is None:
            unmatched.append(path)
        else:
            structures[series].append(Structure(path))
    # A file that refers to its series outranks one whose name only hints that it is a mask.
    outranked = {path for path in matches if matches[path].case in structures}
    outranked -= masks_by_name([*outranked], root)
    for path, (index, variant, is_structure) in matches.items():
        if path in outranked:
            continue
        if is_structure:
            structures[index].append(Structure(path, variant))
        elif (other := label_maps.setdefault(index, path)) != path:
            label_maps[index] = _not_predicted(path, other, discovered, masks, root)
    for index, found in structures.items():
        cases[index] = replace(cases[index], mask=found[0].path, structures=tuple(found))
    for index, path in label_maps.items():
        case = replace(cases[index], further_masks=(*further.get(path, ()),))
        cases[index] = with_mask(case, path)
    unused = outranked | {part.path for index in label_maps for part in structures.get(index, ())}
    reason = "is left out, since its scan has another mask. To use it, name it in a table."
    discovered.problems += left_out(unused, reason)
    if unmatched:
        reason = "seems to be a mask, but matches no scan here, or several, so it is left out."
        remedy = _remedy(cases, unmatched, masks, root)
        discovered.problems += left_out(unmatched, f"{reason} To pair it, give {remedy}.")


def _remedy(
    cases: Sequence[Case], chosen: Sequence[Path], masks: Collection[Path], root: Path
) -> str:
    """Says how to give the scans the `chosen` masks."""
    if patterns := pairing_patterns([case.place for case in cases], chosen, masks, root):
        return f"{patterns}, or a table with the columns `image` and `mask`"
    return "a table with the columns `image` and `mask`, or a pattern with --set data.masks"


def _refuse_field_of_view_masks(
    matches: dict[Path, Match], unmatched: Sequence[Path], cases: Sequence[Case], root: Path
) -> None:
    """In DRIVE, `mask` holds the field of view, and `1st_manual` beside it the ground truth."""
    manual = {path.parent for path in unmatched if "manual" in words_of(path.parent.name)}
    for folder in sorted(manual, key=lambda path: (split_in(path.parent.name) != "train", path)):
        paired = [path for path in matches if path.parent == folder.with_name("mask")]
        scans = [cases[matches[path].case].place for path in paired]
        drawn = [path for path in unmatched if path.parent == folder]
        if patterns := pairing_patterns(scans, drawn, drawn, root):
            raise UnusableFile(
                folder,
                f"and {pretty_path(paired[0].parent)} hold masks of the same scans, and the second "
                f"may mark only the field of view. To use the first, give {patterns}. "
                "Or move one of them away.",
            )


def _further_masks(masks: Collection[Path]) -> dict[Path, list[Path]]:
    """Returns the files `NAME_mask_1`, `NAME_mask_2`, ... that lie beside each `NAME_mask`."""
    by_name, further = {(path.parent, stem(path)): path for path in masks}, defaultdict(list)
    for path in sorted(masks):
        match = FURTHER_MASKS.fullmatch(stem(path))
        if match and (first := by_name.get((path.parent, match[1]))):
            further[first].append(path)
    return further


def _with_variants_resolved(
    matches: dict[Path, Match], discovered: Discovered, root: Path
) -> dict[Path, Match]:
    """A scan's variants are structures, or observers if they differ only in a number."""
    by_case = defaultdict(set)
    for match in (match for match in matches.values() if match.variant and not match.is_structure):
        by_case[match.case].add(match.variant)
    competing = {
        variant for variants in by_case.values() if len(variants) > 1 for variant in variants
    }
    if not competing:
        return matches
    if len({_COUNTING.sub("", variant.lower()) for variant in competing}) > 1:
        return {
            path: match._replace(is_structure=bool(match.variant))
            for path, match in matches.items()
        }
    later = [
        path
        for path, match in matches.items()
        if match.variant in competing and match.variant != min(by_case[match.case])
    ]
    chosen = [path for path in later if matches[path].variant == matches[later[0]].variant]
    reason = (
        f"seems to be another observer's mask, and is left out in favour of {min(competing)}. "
        f"To use it instead, give {_remedy(discovered.cases, chosen, matches, root)}. "
        "If the files are different structures, write {structure} in data.masks where they differ."
    )
    discovered.problems += left_out(later, reason)
    unused = {*later}
    return {path: match for path, match in matches.items() if path not in unused}


def _not_predicted(
    mask: Path, other: Path, discovered: Discovered, masks: Collection[Path], root: Path
) -> Path:
    """Chooses between two masks of one scan, if one of them is a corrected prediction."""
    if (is_first := is_prediction(mask)) == is_prediction(other):
        alike = sorted(path for path in masks if path.parent.name == other.parent.name)
        raise UnusableFile(
            mask,
            f"and {pretty_path(other)} are masks of one scan. Move one, or choose with "
            f"{_remedy(discovered.cases, alike, masks, root)}.",
        )
    corrected, chosen = (mask, other) if is_first else (other, mask)
    message = (
        f"is a corrected prediction, and is left out, as its scan has the mask "
        f"{pretty_path(chosen)}. Move that one away to use the correction."
    )
    discovered.problems.append(Problem(corrected, "warning", message))
    return chosen


class _MaskMatcher:
    """Finds a mask's scan by rules from the strictest to the loosest. Each needs a single match."""

    def __init__(self, cases: Sequence[Case], masks: Collection[Path], root: Path) -> None:
        self._cases, self._root = cases, root
        self._masks_in = Counter(mask.parent for mask in masks)
        self._recurring = recurring_names(masks)
        self._by_path = self._index(
            lambda case: {(self._folders(case.place), n) for n in (case.name, stem(case.place))}
        )
        self._by_subject = self._index(
            lambda case: {(self._folders(case.place), _without_contrast(case.name))}
        )
        self._by_name = self._index(lambda case: {case.name})
        self._by_folder = self._index(lambda case: {case.place.parent, case.place})
        self._by_series = self._index(lambda case: {series.uid for series in case.series})
        self._by_frame = self._index(lambda case: {s.frame_of_reference for s in case.series})

    def _index(self, keys: Callable[[Case], Collection[Hashable]]) -> dict[Hashable, list[int]]:
        index = defaultdict(list)
        for case_index, case in enumerate(self._cases):
            for key in keys(case):
                index[key].append(case_index)
        return index

    def _parts(self, path: Path) -> tuple[str, ...]:
        parts = path.parts[len(self._root.parts) : -1]
        return parts[2:] if parts[:1] == ("derivatives",) else parts  # BIDS names a pipeline next

    def _folders(self, path: Path) -> tuple[str, ...]:
        """Returns the parent folders that a scan and its mask have in common."""
        generic = IMAGE_FOLDERS, MASK_FOLDERS
        return tuple(p for p in self._parts(path) if not any(kind.fullmatch(p) for kind in generic))

    def match(self, path: Path) -> Match | None:
        index = self._match_label_map(path)
        match = Match(index) if index is not None else self._match_structure(path)
        match = match or self._match_words(path) or self._match_neighbour(path)
        if match and (structure := BIDS_STRUCTURE.search(stem(path))):
            side = next((name for key, name in BIDS_SIDES.items() if key in stem(path)), "")
            return Match(match.case, side + structure[1], True)
        return match

    def _match_neighbour(self, path: Path) -> Match | None:
        """The layout is `CASE/NAME`, beside the only scan of that folder."""
        scans, name = self._by_folder.get(path.parent, []), stem(path)
        if len(scans) != 1 or name not in self._recurring:
            return None
        match = MASK_NAMES.fullmatch(name)
        return Match(scans[0], (match and match[1]) or name, self._masks_in[path.parent] > 1)

    def _match_label_map(self, path: Path) -> int | None:
        match, folders = MASK_NAMES.fullmatch(stem(path)), self._folders(path)
        base = (match[1] or "") if match else stem(path)
        stems = (stem(path), base, *with_scan_prefixes(stem(path)))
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

    def _match_structure(self, path: Path) -> Match | None:
        """The layouts are `CASE/segmentations/NAME`, `labels/CASE/NAME` and `labels/NAME/CASE`."""
        folder = path.parent
        candidates = []
        if is_among_masks(folder, self._root) and not MASK_FOLDERS.fullmatch(folder.name):
            pairs = ((folder.name, stem(path)), (stem(path), folder.name))
            candidates = [
                (self._by_path.get((self._folders(folder), scan), []), name) for scan, name in pairs
            ]
        # At the top level, a single such file is more likely the mask of a missing scan.
        elif names_masks(folder.name) and (
            folder.parent != self._root or self._masks_in[folder] != 1
        ):
            candidates = [(self._by_folder.get(folder.parent, []), stem(path))]
        return next((Match(n[0], name, True) for n, name in candidates if len(n) == 1), None)

    def _match_words(self, path: Path) -> Match | None:
        """Ignores the words for scans and masks, and an ending or a folder that the scan lacks."""
        name, parts = stem(path), self._parts(path)
        folder = parts[-1] if parts and not MASK_FOLDERS.fullmatch(parts[-1]) else ""
        places = [(self._place(parts), folder if names_masks(folder) else "")]
        if any(map(names_masks, parts[:-1])):
            places.append((self._place(parts[:-1]), folder))
        for start, ending in [(name, ""), *shortened(name)]:
            # A further number makes it another scan's name, or a second version of a mask.
            if (
                ending
                and specific_words(ending)
                and all(map(str.isdecimal, specific_words(ending)))
            ):
                continue
            for place, variant in places:
                if len(found := self._by_words.get((place, specific_words(start)), [])) == 1:
                    return Match(found[0], ending if specific_words(ending) else variant)
        return None

    def match_by_number(self, masks: Sequence[Path], taken: Collection[int]) -> dict[Path, Match]:
        """Pairs names that differ only in their words, such as `ct_02` and `organs_02`."""

        def key(path: Path, name: str) -> Hashable:
            numbers = tuple(filter(str.isdecimal, specific_words(name)))
            return numbers and (self._place(self._parts(path)), numbers)

        if not masks:
            return {}
        scans = self._index(lambda case: {key(case.place, case.name)})
        scan_words = {word for case in self._cases for word in specific_words(case.name)}
        counts, matches = Counter(key(path, stem(path)) for path in masks), {}
        for path in masks:
            found = scans[number] if (number := key(path, stem(path))) else []
            if len(found) == counts[number] == 1 and found[0] not in taken:
                # A word that other scans have, as `left` or `benign`, is a part of the name.
                words = scan_words.intersection(specific_words(stem(path)))
                if words <= {*specific_words(self._cases[found[0]].name)}:
                    matches[path] = Match(found[0])
        return matches

    @cached_property
    def _by_words(self) -> dict[Hashable, list[int]]:
        return self._index(
            lambda case: {(self._place(self._parts(case.place)), specific_words(case.name))}
        )

    def _place(self, folders: Sequence[str]) -> Hashable:
        """Reduces folders to what tells scans apart: their split, and their specific words."""
        splits = [split for name in folders if (split := split_of_folder(name) or split_in(name))]
        specific = (
            tuple(word for word in specific_words(name) if word in self._distinguishing_words)
            if names_masks(name) or names_scans(name)
            else name
            for name in folders
            if name not in self._common_folders and not (split_of_folder(name) or split_in(name))
        )
        return (splits or ["train"])[0], *filter(None, specific)

    @cached_property
    def _common_folders(self) -> set[str]:
        folders = [{*self._parts(case.place)} for case in self._cases]
        return set.intersection(*folders) if folders else set()

    @cached_property
    def _distinguishing_words(self) -> set[str]:
        """The words in the scans' folders that are not common to all of them."""
        folders = {self._parts(case.place) for case in self._cases}
        words = [{word for name in parts for word in specific_words(name)} for parts in folders]
        return set.union(*words) - set.intersection(*words) if words else set()

    def match_dicom_seg(self, path: Path) -> int | None:
        sources = referenced_series(path)
        matches = [match for uid in sources for match in self._by_series.get(uid, [])]
        if not sources:
            matches = [n for uid in referenced_frames(path) for n in self._by_frame.get(uid, [])]
        if len(matches) == 1:
            return matches[0]
        index = 0 if len(self._cases) == 1 else self._match_label_map(path)
        # A segmentation that names its source series cannot belong to one with another UID.
        has_uid = index is not None and any(series.uid for series in self._cases[index].series)
        return None if sources and has_uid else index


def _without_contrast(name: str) -> str | None:
    """Removes a modality or sequence suffix: `ana_T1w` becomes `ana`."""
    subject, _, last = name.rpartition("_")
    return subject if subject and named_modality(last) else None
