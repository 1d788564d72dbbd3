"""Tells the masks in a folder from its scans: by name and, where that only hints, by content."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from pathlib import Path

import numpy as np

from medloom.data.cases import named_modality
from medloom.data.layouts.paths import IMAGE_FOLDERS, is_among_masks
from medloom.data.layouts.words import names_masks, names_scans, words_of
from medloom.io.files import UnusableFile
from medloom.io.formats.images import read_2d_mask
from medloom.io.names import SLICER, has_suffix, is_2d_image, stem
from medloom.io.scans import read_scan

MASK_NAMES = re.compile(r"(?:(.*)[_.-])?(mask|msk|d?seg|segmentation|labels?|gt)", re.IGNORECASE)
NUMBERED_MASKS = re.compile(r".*[_.-](mask|seg|segmentation)[_.-]v?\d", re.IGNORECASE)
MASK_PREFIX = re.compile(r"(?:mask|seg|segmentation|label)([_-].+)", re.IGNORECASE)
SCAN_PREFIXES = ("volume", "image", "img", "scan")
MAX_FEW_VALUES = 5
MIN_FLAT_FRACTION = 0.8
"""In a label map, at least this fraction of the labelled voxels equal their neighbour."""


def masks_among(files: Sequence[Path], root: Path, beside_series: bool = False) -> set[Path]:
    """Returns the files that are masks. If no scan would remain, they are taken as scans."""
    in_folders = {path for path in files if is_among_masks(path, root)}
    named = masks_by_name(files, root)
    hinted = _confirmed_by_content([path for path in files if path not in named], root)
    choices = (named | hinted, named, in_folders, _with_mask_names(files))
    return next((masks for masks in choices if beside_series or len(masks) < len(files)), set())


def masks_by_name(files: Sequence[Path], root: Path) -> set[Path]:
    return {path for path in files if is_among_masks(path, root)} | _with_mask_names(files)


def _with_mask_names(files: Sequence[Path]) -> set[Path]:
    stems = {*map(stem, files)}
    return {
        path
        for path in files
        if MASK_NAMES.fullmatch(name := stem(path))
        or NUMBERED_MASKS.fullmatch(name)
        or has_suffix(path, SLICER)
        or not stems.isdisjoint(with_scan_prefixes(name))
    }


def with_scan_prefixes(name: str) -> list[str]:
    """Returns the likely scan names for a mask name, such as `volume-7` for `segmentation-7`."""
    match = MASK_PREFIX.fullmatch(name)
    return [prefix + match[1] for prefix in SCAN_PREFIXES] if match else []


def scans_named_by(masks: Collection[Path]) -> set[str]:
    return {
        (match[1] or "") if (match := MASK_NAMES.fullmatch(name)) else name
        for name in map(stem, masks)
    }


def shortened(name: str) -> Iterator[tuple[str, str]]:
    """Yields each way to cut a name at a separator, with the longest first part first."""
    for gap in reversed([*re.finditer(r"[_. -]+", name)]):
        yield name[: gap.start()], name[gap.end() :]


def recurring_names(files: Collection[Path]) -> set[str]:
    """Returns the volumes' names that several folders have, unless they name a scan or a number."""
    counts = Counter(stem(path) for path in files if not is_2d_image(path))
    return {
        name
        for name, count in counts.items()
        if count > 1 and name[:1].isalpha() and not (names_scans(name) or _is_numbered(name))
        if not named_modality(name)
    }


def _is_numbered(name: str) -> bool:
    """Is true for `case_017`, but not for `L1` or `rib_12`."""
    return bool(re.search(r"\d{3}|(?<!\d)0\d", name))


def _confirmed_by_content(files: Sequence[Path], root: Path) -> set[Path]:
    """Groups the files by what hints that they are masks, and looks at a few of each group."""
    stems, groups = {*map(stem, files)}, defaultdict(list)
    recurring = recurring_names(files)
    files_in = Counter(path.parent for path in files)
    for path in files:
        # In `ana/{ct,liver}.nii.gz`, only the content tells a structure from a channel.
        may_be_structure = stem(path) in recurring and files_in[path.parent] > 1
        if hint := _hint(path, root, stems) or (may_be_structure and ("structure", stem(path))):
            groups[hint].append(path)
    return {path for paths in groups.values() if _look_like_masks(paths) for path in paths}


def _hint(path: Path, root: Path, stems: Collection[str]) -> Hashable:
    """A hint is a word for masks in the path, or words that follow the name of another file."""

    def letters(name: str) -> tuple[str, ...]:
        return tuple(word for word in words_of(name) if not word.isdecimal())

    name = stem(path)
    ending = next((letters(end) for start, end in shortened(name) if start in stems), ())
    if ending or names_masks(name):
        return "ending", ending or tuple(filter(names_masks, words_of(name)))
    folders = path.parts[len(root.parts) : -1]
    for depth, folder in reversed([*enumerate(folders)]):
        if IMAGE_FOLDERS.fullmatch(folder):
            break
        if names_masks(folder):
            return depth, letters(folder), len(folders)
    return None


def _look_like_masks(paths: Sequence[Path]) -> bool:
    return all(map(_looks_like_mask, dict.fromkeys([paths[0], paths[len(paths) // 2], paths[-1]])))


def _looks_like_mask(path: Path) -> bool:
    try:
        if is_2d_image(path):
            values = read_2d_mask(path)
        else:
            values = read_scan(path, keep_integers=True).volume.voxels[0]
    except (UnusableFile, MemoryError):
        return False
    if values.min() != 0:
        return False
    labelled = values[1:] > 0
    if len(present := np.unique(inside := values[1:][labelled])) <= MAX_FEW_VALUES:
        return bool((present == np.rint(present)).all())
    return bool(np.mean(inside == values[:-1][labelled]) >= MIN_FLAT_FRACTION)
