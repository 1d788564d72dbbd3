"""Finds each case's file in a folder of predicted masks, and refuses what is ambiguous."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from medloom.core.errors import UserError, counted, listing
from medloom.data.cases import Case
from medloom.data.layouts.paths import files_under
from medloom.io import names
from medloom.io.file_manifest import FileManifest
from medloom.io.files import pretty_path
from medloom.io.formats.dicom.files import is_dicom
from medloom.io.formats.segments import has_segments, referenced_series
from medloom.io.predictions import Manifest
from medloom.tasks.segmentation.outputs import manifest_key

MAX_PATHS_TRIED = 50_000
"""This bounds the search for the scans of a manifest, at each level of folders."""


def pair_files(folder: Path, cases: Sequence[Case], all_cases: Sequence[Case]) -> dict[str, Path]:
    """Returns each case's mask by the case's name. `all_cases` adds those of the other splits."""
    is_2d = cases[0].dimensions == 2
    found = _Candidates(folder, is_2d, [*all_cases, *cases], MAX_PATHS_TRIED // len(cases))
    files: dict[str, Path] = {}
    users: dict[Path, Case] = {}
    missing, ambiguous = [], []
    for case in cases:
        if not (paths := found.files_for(case)):
            missing.append(case.name + (".png" if is_2d else ".nii.gz"))
            continue
        path = files[case.name] = paths[0]
        file, scan = pretty_path(path), pretty_path(case.place)
        if len(paths) > 1:
            ambiguous.append(f"{file} and {paths[1].name} could both be the mask of {scan}")
        elif (user := users.setdefault(path, case)).scan_key != case.scan_key:
            ambiguous.append(f"{file} could be the mask of {pretty_path(user.place)} or of {scan}")
        elif other := found.other_scan_of(path, case):
            ambiguous.append(f"{file} was predicted for {pretty_path(other)}, not for {scan}")
        elif namesake := found.namesake_of(path):
            ambiguous.append(f"{file} and {pretty_path(namesake)} could both be the mask of {scan}")
    if ambiguous:
        raise UserError(
            f"{pretty_path(folder)} has no clear mask for {counted(len(ambiguous), 'case')}\n"
            f"{listing(ambiguous)}\n"
            "Keep one file for each case, or predict these scans into a new folder."
        )
    if missing:
        raise UserError(
            f"{pretty_path(folder)} lacks the masks of {counted(len(missing), 'case')}\n"
            f"{listing(missing)}\n"
            "Omitting them would inflate the metrics. Predict them, or choose another --split."
        )
    return files


class _Candidates:
    """The mask files of a folder, and what the manifest of `predict` says about them."""

    def __init__(self, folder: Path, is_2d: bool, cases: Sequence[Case], max_siblings: int) -> None:
        is_mask = names.is_2d_image if is_2d else names.is_volume
        scans = {path for case in cases for path in case.images}
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        self._files = files_under(folder, with_outputs=True)
        for path in self._files:
            if (is_mask(path) or names.has_suffix(path, names.DICOM)) and path not in scans:
                name = path.with_name(names.stem(path)).relative_to(folder).as_posix()
                self._by_name[name].append(path)
        self._written = {folder / name for name in FileManifest(folder).versions}
        self._cases = {manifest_key(case): case for case in cases}
        self._entries = Manifest(folder, "masks", is_valid=True).entries
        self._keys = {  # the digest of each predicted file's scan
            path: key
            for key, entry in self._entries.items()
            for path in self._by_name.get(entry.name, ())
        }
        self._longer_names = {  # of the predictions whose scans are not in the data, by each ending
            entry.name.split("/", depth)[-1]: self._by_name[entry.name][0]
            for key, entry in self._entries.items()
            if key not in self._cases and entry.name in self._by_name
            for depth in range(1, entry.name.count("/") + 1)
        }
        self._folders_in = cache(lambda parent: _folders_in(parent)[: max(max_siblings, 10)])

    def files_for(self, case: Case) -> list[Path]:
        entry = self._entries.get(manifest_key(case))
        if entry and (paths := self._by_name.get(entry.name)):
            # The last call counts, if `predict` has written the mask in several formats.
            last = [path for path in paths if path.name.endswith(entry.suffix)]
            return [path for path in paths if path in last or path not in self._written] or paths
        # A name that includes a folder would be ambiguous without it.
        stems = [names.stem(p) for p in (case.place, case.mask) if p and "/" not in case.name]
        named = next(filter(None, map(self._by_name.get, (case.name, *stems))), [])
        return named or (self._by_series.get(case.series[0].uid, []) if case.series else [])

    @cached_property
    def _by_series(self) -> dict[str, list[Path]]:
        """Other tools name a DICOM SEG or an RTSTRUCT as they like, but it refers to its series."""
        index = defaultdict(list)
        for path in self._files:
            if path not in self._written and is_dicom(path) and has_segments(path):
                for uid in referenced_series(path):
                    index[uid].append(path)
        return index

    def other_scan_of(self, path: Path, case: Case) -> Path | None:
        """Returns the different, existing scan that the file was predicted for, if there is one.

        The manifest holds only a digest of the scan's path. So the scan is looked for in the data,
        and wherever one folder of this case's path differs, as `train` does from `test`.
        """
        if (key := self._keys.get(path)) is None:
            return None
        if other := self._cases.get(key):
            return None if other.scan_key == case.scan_key else other.place
        for ours, theirs in self._sibling_folders(case.place):
            places = [Path(place.replace(ours, theirs, 1)) for place in case.scan_key]
            if manifest_key(replace(case, images=tuple(places), series=())) == key:
                image = Path(str(case.images[0]).replace(ours, theirs, 1))
                is_copy = image.is_file() and filecmp.cmp(image, case.images[0], shallow=False)
                return places[0] if places[0].exists() and not is_copy else None
        return None

    def namesake_of(self, path: Path) -> Path | None:
        """After the data has moved, `a` and `images/a` could each be the prediction for `a`."""
        if (key := self._keys.get(path)) is None or key in self._cases:
            return None
        return self._longer_names.get(self._entries[key].name)

    def _sibling_folders(self, path: Path) -> Iterator[tuple[str, str]]:
        for folder in path.parents[:-1]:
            for sibling in self._folders_in(folder.parent):
                yield f"{folder}{os.sep}", f"{sibling}{os.sep}"


def _folders_in(parent: Path) -> list[str]:
    with suppress(OSError), os.scandir(parent) as entries:
        return sorted(entry.path for entry in entries if entry.is_dir())
    return []
