"""Matches the rows of any tool's `predictions.csv` to cases, by the paths of their images."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath

from medloom.core.errors import counted, listing
from medloom.data.cases import Case
from medloom.data.layouts.paths import IMAGE_FOLDERS, split_of_folder
from medloom.io.files import UnusableFile, absolute, pretty_path

Parts = tuple[str, ...]


def match_rows(
    file: Path, images: Sequence[str], cases: Sequence[Case], all_cases: Iterable[Case] = ()
) -> list[int]:
    """Returns the index in `images` of each case. `all_cases` adds those of the other splits.

    A row belongs to the case that has its path or else, as the data may have moved, to the one
    case with whose path it shares the longest ending.
    """
    index = _CaseIndex([*cases, *all_cases], file.parent)
    rows: dict[Path, dict[float, list[int]]] = defaultdict(lambda: defaultdict(list))
    doubts: dict[Path, str] = {}
    for row, image in enumerate(images):
        paths, length = index.find(image)
        if len(paths) > 1:
            doubt = f"the row {image} could be any of {len(paths):,} images"
            # Many rows may fit the same many images, which must not take quadratic time.
            doubts |= {} if paths[0] in doubts else dict.fromkeys(paths, doubt)
        elif paths and index.contradicts(image, paths[0], length):
            doubts[paths[0]] = f"the row {image} is of another image"
        elif paths:
            rows[paths[0]][length].append(row)
    best = {path: by_length[max(by_length)] for path, by_length in rows.items()}
    unclear = []
    for path in (case.images[0] for case in cases):
        if len(found := best.get(path, [])) != 1:
            reason = f"{len(found)} rows" if found else doubts.get(path, "no row")
            unclear.append(f"{pretty_path(path)}: {reason}")
    if unclear:
        raise UnusableFile(
            file,
            f"has no row, or several, for {counted(len(unclear), 'case')}\n{listing(unclear)}\n"
            "Omitting them would inflate the metrics. Give each one row, with enough of its path "
            "to tell it from the others, or choose another --split.",
        )
    return [best[case.images[0]][0] for case in cases]


class _CaseIndex:
    def __init__(self, cases: Sequence[Case], folder: Path) -> None:
        self._cases = {case.images[0]: case for case in cases}
        self._by_ending: dict[Parts, list[Path]] = defaultdict(list)
        parents = defaultdict(set)
        for path, case in self._cases.items():
            parents[case.source.path].add(path.parent)
            parts = _parts(str(path))
            for start in range(len(parts)):
                self._by_ending[parts[start:]].append(path)
        self._shared = {
            source: len(_parts(f"{os.path.commonpath(folders)}/name")) - 1
            for source, folders in parents.items()
        }
        """The number of leading folders that all the images of a source have in common."""
        sources = (path if path.is_dir() else path.parent for path in parents)
        self._bases = {folder, Path.cwd(), *sources}

    def _readings(self, image: str) -> set[Path]:
        return {absolute(base / image.replace("\\", "/")) for base in self._bases}

    def find(self, image: str) -> tuple[list[Path], float]:
        """Returns the images that fit a row best, and how many parts of their paths match."""
        if paths := [path for path in self._readings(image) if path in self._cases]:
            return paths, float("inf")
        parts = _parts(image)
        endings = (parts[start:] for start in range(len(parts)))
        ending = next((ending for ending in endings if ending in self._by_ending), ())
        return self._by_ending.get(ending, []), len(ending)

    def contradicts(self, image: str, path: Path, length: float) -> bool:
        """Returns whether the row differs from the case in more than where the data lies."""
        written, actual, case = _parts(image), _parts(str(path)), self._cases[path]
        if path in (readings := self._readings(image)):
            return False
        # If the row's own file is still there, the case must be a copy of it.
        if image != path.name and (others := [*filter(os.path.isfile, readings)]):
            return not any(filecmp.cmp(other, path, shallow=False) for other in others)
        if length == min(len(written), len(actual)):
            return False
        theirs, ours = written[-int(length) - 1], actual[-int(length) - 1]
        tells_cases_apart = len(actual) - length > self._shared[case.source.path]
        splits = split_of_folder(theirs), split_of_folder(ours)
        is_other_split = all(splits) and splits[0] != splits[1]
        return tells_cases_apart or is_other_split or ours in case.source.classes


def _parts(path: str) -> Parts:
    """Splits a path of any system, without the folders that say nothing, such as `images`."""
    windows_path = PureWindowsPath(path)
    *folders, name = windows_path.parts or ("",)
    generic = (IMAGE_FOLDERS.fullmatch(folder) for folder in folders)
    telling = (
        folder
        for folder, match in zip(folders, generic, strict=True)
        if folder not in (windows_path.anchor, "..") and not (match and not match[2])
    )
    return *telling, name
