"""Which files in a folder are masks, and whose."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from pathlib import Path

from medloom.data.cases import Case, Discovered, Problem, Structure, modality_name
from medloom.data.layouts.folder_names import IMAGE_FOLDERS, MASK_FOLDERS, is_among_masks
from medloom.data.layouts.structures import with_mask
from medloom.io.files import UnusableFile, pretty_path
from medloom.io.formats.segments import sources_of
from medloom.io.names import SLICER, has_suffix, stem

MASK_NAMES = re.compile(r"(?:(.*)[_.-])?(mask|d?seg|segmentation|labels?|gt)", re.IGNORECASE)
FURTHER_MASKS = re.compile(r".*[_.-](mask|seg|segmentation)[_.-]v?\d", re.IGNORECASE)
MASK_PREFIX = re.compile(r"(?:mask|seg|segmentation|label)([_-].+)", re.IGNORECASE)
BIDS_DETAILS = re.compile(r"_(desc|label|seg|space)-[a-zA-Z0-9]+")
SCAN_PREFIXES = ("volume", "image", "img", "scan")


def masks_among(files: Sequence[Path], root: Path, beside_series: bool = False) -> set[Path]:
    """With no scans beside them, they are the scans."""
    stems = {*map(stem, files)}
    in_folders = {own for own in files if is_among_masks(own, root)}
    by_name = {
        own
        for own in files
        if MASK_NAMES.fullmatch(name := stem(own))
        or FURTHER_MASKS.fullmatch(name)
        or has_suffix(own, SLICER)
        or not stems.isdisjoint(_with_scan_prefixes(name))
    }
    choices = (in_folders | by_name, in_folders, by_name)
    return next((own for own in choices if beside_series or len(own) < len(files)), set())


def _with_scan_prefixes(name: str) -> list[str]:
    """`volume-7` and its like, for `segmentation-7`."""
    found = MASK_PREFIX.fullmatch(name)
    return [prefix + found[1] for prefix in SCAN_PREFIXES] if found else []


def scans_named_by(masks: Collection[Path]) -> set[str]:
    return {
        (named[1] or "") if (named := MASK_NAMES.fullmatch(own)) else own
        for own in map(stem, masks)
    }


def add_masks(
    found: Discovered, masks: Collection[Path], drawn: Collection[Path], root: Path
) -> None:
    """`drawn` are DICOM SEG files, which say themselves whose they are."""
    if not (masks or drawn):
        return
    owners = _Owners(found.cases, masks, root)
    maps: dict[int, Path] = {}
    structures = defaultdict(list)
    for path in sorted([*masks, *drawn]):
        if path in drawn:
            if (index := owners.of_segmentation(path)) is not None:
                structures[index].append(Structure(path))
        elif (index := owners.of_label_map(path)) is not None:
            if (other := maps.setdefault(index, path)) != path:
                raise UnusableFile(
                    path,
                    f"and {pretty_path(other)} are masks of one scan. Move one, or give a table.",
                )
        elif owner := owners.of_structure(path):
            index, name = owner
            structures[index].append(Structure(path, name))
        if index is None:
            message = (
                "seems to be a mask, but of no scan here, or of several. It is left out; "
                "a table with the columns `image` and `mask` pairs them."
            )
            found.problems.append(Problem(path, "warning", message))
    for index, own in structures.items():
        found.cases[index] = replace(found.cases[index], mask=own[0].path, structures=tuple(own))
    for index, path in maps.items():
        found.cases[index] = with_mask(found.cases[index], path)


class _Owners:
    """Each method gives the place in `cases` of a mask's scan, if only one can be meant."""

    def __init__(self, cases: Sequence[Case], masks: Collection[Path], root: Path) -> None:
        self._cases, self._root = cases, root
        self._masks_in = Counter(own.parent for own in masks)
        self._by_path = self._index(
            lambda case: {(self._folders(case.place), own) for own in (case.name, stem(case.place))}
        )
        self._by_subject = self._index(
            lambda case: {(self._folders(case.place), _without_contrast(case.name))}
        )
        self._by_name = self._index(lambda case: {case.name})
        self._by_folder = self._index(lambda case: {case.place.parent, case.place})
        self._by_series = self._index(lambda case: {own.uid for own in case.series})

    def _index(self, keys: Callable[[Case], Collection[Hashable]]) -> dict[Hashable, list[int]]:
        index = defaultdict(list)
        for place, case in enumerate(self._cases):
            for key in keys(case):
                index[key].append(place)
        return index

    def _folders(self, path: Path) -> tuple[str, ...]:
        """What a scan's folders and its mask's have in common."""
        parts = path.parts[len(self._root.parts) : -1]
        if parts[:1] == ("derivatives",):  # BIDS, where the pipeline's name comes next
            parts = parts[2:]
        return tuple(
            part
            for part in parts
            if not (IMAGE_FOLDERS.fullmatch(part) or MASK_FOLDERS.fullmatch(part))
        )

    def of_label_map(self, path: Path) -> int | None:
        named, folders = MASK_NAMES.fullmatch(stem(path)), self._folders(path)
        base = (named[1] or "") if named else stem(path)
        names = (stem(path), base, *_with_scan_prefixes(stem(path)))
        choices = [self._by_path.get((folders, own), []) for own in names]
        if named and (beside := self._by_folder.get(path.parent)):
            name = self._cases[beside[0]].name
            is_its = not base or (name.startswith(base) and not name[len(base) :][:1].isalnum())
            choices.append(beside if is_its else [])
        elif named and not is_among_masks(path, self._root):
            choices.append(self._by_name.get(base, []))
        # Beside `liver_ct`, `segmentations/liver` is one structure among several.
        if named or path.parent.parent not in self._by_folder:
            subject = (folders, BIDS_DETAILS.sub("", base))
            choices += (own.get(subject, []) for own in (self._by_path, self._by_subject))
        return _only(choices)

    def of_structure(self, path: Path) -> tuple[int, str] | None:
        """Also its name. `CASE/segmentations/NAME`, `labels/CASE/NAME` or `labels/NAME/CASE`."""
        folder = path.parent
        if MASK_FOLDERS.fullmatch(folder.name):
            # Directly in the data, one such file is more likely the mask of an absent scan.
            is_lone = folder.parent == self._root and self._masks_in[folder] == 1
            tries = [] if is_lone else [(self._by_folder.get(folder.parent, []), stem(path))]
        elif is_among_masks(path, self._root):
            pairs = ((folder.name, stem(path)), (stem(path), folder.name))
            tries = [
                (self._by_path.get((self._folders(folder), scan), []), own) for scan, own in pairs
            ]
        else:
            return None
        return next(((own[0], name) for own, name in tries if len(own) == 1), None)

    def of_segmentation(self, path: Path) -> int | None:
        sources = sources_of(path)
        index = _only([[own for uid in sources for own in self._by_series.get(uid, [])]])
        if index is not None:
            return index
        index = 0 if len(self._cases) == 1 else self.of_label_map(path)
        # One that names its source was not drawn on a series of another UID.
        is_other = (
            index is not None and sources and any(own.uid for own in self._cases[index].series)
        )
        return None if is_other else index


def _without_contrast(name: str) -> str | None:
    """`ana`, of `ana_T1w`."""
    subject, _, last = name.rpartition("_")
    return subject if subject and modality_name(last) in ("ct", "mr", "pet") else None


def _only(choices: Sequence[Sequence[int]]) -> int | None:
    return next((own[0] for own in choices if len(own) == 1), None)
