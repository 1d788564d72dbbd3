"""Which files in a folder are masks, and whose."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from pathlib import Path

from medloom.data.cases import Case, Found, Problem, Structure
from medloom.data.layouts.folder_names import IMAGE_FOLDERS, MASK_FOLDERS
from medloom.data.layouts.structures import with_mask
from medloom.io.files import UnusableFile, shown
from medloom.io.names import SLICER, has_suffix, stem
from medloom.io.segments import sources_of

MASK_NAMES = re.compile(r"(?:(.*)[_.-])?(mask|seg|segmentation|labels?|gt)", re.IGNORECASE)


def masks_among(files: Sequence[Path], root: Path, beside_series: bool = False) -> set[Path]:
    """With no scans beside them, they are the scans."""
    depth = len(root.parts)
    in_folders = {own for own in files if any(map(MASK_FOLDERS.fullmatch, own.parts[depth:-1]))}
    by_name = {own for own in files if MASK_NAMES.fullmatch(stem(own)) or has_suffix(own, SLICER)}
    choices = (in_folders | by_name, in_folders, by_name)
    return next((own for own in choices if beside_series or len(own) < len(files)), set())


def add_masks(found: Found, masks: Collection[Path], drawn: Collection[Path], root: Path) -> None:
    """`drawn` are DICOM SEG files, which say themselves whose they are."""
    if not (masks or drawn):
        return
    owners = _Owners(found.cases, root)
    maps: dict[int, Path] = {}
    structures = defaultdict(list)
    for path in sorted([*masks, *drawn]):
        if path in drawn:
            if (index := owners.of_segmentation(path)) is not None:
                structures[index].append(Structure(path))
        elif (index := owners.of_label_map(path)) is not None:
            if (other := maps.setdefault(index, path)) != path:
                raise UnusableFile(
                    path, f"and {shown(other)} are masks of one scan. Move one, or give a table."
                )
        elif (index := owners.of_structure(path)) is not None:
            structures[index].append(Structure(path, stem(path)))
        if index is None:
            message = "seems to be a mask, but of no scan here. It is left out; a table pairs them."
            found.problems.append(Problem(path, "warning", message))
    for index, own in structures.items():
        mask = own[0].path.parent if own[0].name else own[0].path
        found.cases[index] = replace(found.cases[index], mask=mask, structures=tuple(own))
    for index, path in maps.items():
        found.cases[index] = with_mask(found.cases[index], path)


class _Owners:
    """Each method gives the place in `cases` of a mask's scan, if only one can be meant."""

    def __init__(self, cases: Sequence[Case], root: Path) -> None:
        self._cases, self._depth = cases, len(root.parts)
        self._by_path = self._index(
            lambda case: {(self._folders(case.place), own) for own in (case.name, stem(case.place))}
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
        parts = path.parts[self._depth : -1]
        return tuple(
            part
            for part in parts
            if not (IMAGE_FOLDERS.fullmatch(part) or MASK_FOLDERS.fullmatch(part))
        )

    def of_label_map(self, path: Path) -> int | None:
        named, folders = MASK_NAMES.fullmatch(stem(path)), self._folders(path)
        base = (named[1] or "") if named else stem(path)
        choices = [self._by_path.get((folders, own), []) for own in (stem(path), base)]
        if named:
            beside = self._by_folder.get(path.parent, [])
            is_its = len(beside) == 1 and self._cases[beside[0]].name.startswith(base)
            choices.append(beside if is_its else [])
            if not any(map(MASK_FOLDERS.fullmatch, path.parts[self._depth : -1])):
                choices.append(self._by_name.get(base, []))
        return _only(choices)

    def of_structure(self, path: Path) -> int | None:
        """`labels/CASE/liver.nii.gz`, or `CASE/segmentations/liver.nii.gz` beside one scan."""
        folder = path.parent
        if MASK_FOLDERS.fullmatch(folder.name):
            return _only([self._by_folder.get(folder.parent, [])])
        is_among_masks = any(map(MASK_FOLDERS.fullmatch, folder.parts[self._depth :]))
        key = self._folders(folder), folder.name
        return _only([self._by_path.get(key, [])]) if is_among_masks else None

    def of_segmentation(self, path: Path) -> int | None:
        sources = sources_of(path)
        index = _only([[own for uid in sources for own in self._by_series.get(uid, [])]])
        if index is None:
            index = self.of_label_map(path)
        if index is None and len(self._cases) == 1:
            # One whose source is named, but absent, was not drawn on this series.
            index = None if sources and any(own.uid for own in self._cases[0].series) else 0
        return index


def _only(choices: Sequence[Sequence[int]]) -> int | None:
    return next((own[0] for own in choices if len(own) == 1), None)
