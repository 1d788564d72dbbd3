"""Finds files: walks folders, infers splits and patients from paths, and resolves table cells."""

import errno
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path, PureWindowsPath

from medloom.core.console import note, warn
from medloom.core.errors import counted
from medloom.data.cases import Problem
from medloom.data.layouts.words import names_masks
from medloom.data.splits import split_name
from medloom.io import names
from medloom.io.file_manifest import BACKUP_MARKER, MANIFEST, OUTPUT_MARKERS, FileManifest, Status
from medloom.io.files import UnusableFile, absolute, damaged, pretty_path
from medloom.io.names import is_hidden_or_temporary

IMAGE_FOLDERS = re.compile(r"(images?|imgs?|scans?|volumes?)(tr|ts|val?)?", re.IGNORECASE)
MASK_FOLDERS = re.compile(
    r"(labels?|masks?|segs?|segmentations?|annotations?|gt|ground[ _-]?truth)(tr|ts|val?)?",
    re.IGNORECASE,
)
PATIENT_NAMES = re.compile(r"\bsub-[a-zA-Z0-9]+|\b[Pp]atient[_-]?\d+(?![\d-])|\bp1\d{7}\b")
"""Patient ids as they appear in BIDS, CheXpert and MIMIC-CXR."""


def entries_in(folder: Path) -> list[Path]:
    try:
        _check_access(folder)
        return sorted(path for path in folder.iterdir() if not is_hidden_or_temporary(path.name))
    except OSError as error:
        raise damaged(folder, error) from None


def _check_access(folder: Path) -> None:
    """A folder may let its files be listed, but not opened."""
    if not os.access(folder, os.X_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(folder))


def files_under(
    folder: Path, problems: list[Problem] | None = None, with_outputs: bool = False
) -> list[Path]:
    """Lists the files recursively, following symbolic links, in a fixed order.

    What medloom wrote among the data is left out, unless `with_outputs` is set or the folder holds
    no other scans. A warning of an unreadable folder is added to `problems`, or else printed.
    """

    def report(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            message = f"cannot be read ({error.strerror}), so the scans in it are left out."
            problem = Problem(Path(error.filename or folder), "warning", message)
            warn(str(problem)) if problems is None else problems.append(problem)

    files: list[Path] = []
    outputs: set[Path] = set()
    visited = set()
    for top, folders, file_names in os.walk(folder, onerror=report, followlinks=True):
        parent, subfolders, folders[:] = Path(top), [*folders], []
        if (real := parent.resolve()) in visited:
            continue
        visited.add(real)
        if BACKUP_MARKER in file_names and parent != folder:
            continue
        try:
            _check_access(parent)
        except OSError as error:
            report(error)
            continue
        folders += sorted(name for name in subfolders if not is_hidden_or_temporary(name))
        files += (parent / name for name in file_names if not is_hidden_or_temporary(name))
        if not (with_outputs or OUTPUT_MARKERS.isdisjoint(file_names)):
            outputs.update(_outputs_in(parent, folder))
    return sorted(_without(outputs, files, folder), key=lambda path: path.parts)


def _outputs_in(folder: Path, root: Path) -> Iterator[Path]:
    """Yields medloom's files, except for the corrected masks that will be read as masks."""
    manifest = FileManifest(folder)
    for name in manifest.versions:
        is_mask = is_among_masks(folder / name, root) or MASK_FOLDERS.fullmatch(folder.name)
        if not (is_mask and manifest.status(name, "prediction", quick=True) is Status.EDITED):
            yield folder / name


def _without(outputs: set[Path], files: list[Path], root: Path) -> list[Path]:
    if not outputs:
        return files
    scans = {path for path in files if names.has_suffix(path, names.SCANS) or not path.suffix}
    if scans <= {root / name for name in FileManifest(root).versions}:
        return files  # the user has named an output folder
    if left_out := scans & outputs:
        note(
            f"Leaving out {counted(len(left_out), 'file')} that medloom predicted or plotted, such "
            f"as {pretty_path(min(left_out))}. A corrected mask in `labels` or `masks` does count."
        )
    return [path for path in files if path not in outputs]


def is_prediction(path: Path) -> bool:
    """Returns whether `predict` wrote the file, which may have been corrected since."""
    folders = (folder for folder in path.parents if (folder / MANIFEST).is_file())
    return any(
        path.relative_to(f).as_posix() in _listed_in(f, (f / MANIFEST).stat()) for f in folders
    )


@lru_cache(maxsize=16)
def _listed_in(folder: Path, manifest: os.stat_result) -> frozenset[str]:
    """The manifest's size and date are a part of the key, so that a changed one is read again."""
    return frozenset(FileManifest(folder).versions)


@lru_cache(maxsize=1024)
def informative_folders(parents: tuple[str, ...]) -> tuple[str, ...]:
    """Drops the folders that only name a split or are generic, such as `images`."""
    return tuple(
        part for part in parents if not (split_name(part) or IMAGE_FOLDERS.fullmatch(part))
    )


def is_among_masks(path: Path, root: Path) -> bool:
    return any(map(MASK_FOLDERS.fullmatch, path.parts[len(root.parts) : -1]))


def split_of_folder(name: str) -> str | None:
    """Returns the split that a folder names. `imagesTr` names none, as it holds validation too."""
    held_out = {"ts": "test", "va": "val", "val": "val"}
    images = IMAGE_FOLDERS.fullmatch(name)
    return held_out.get((images[2] or "").lower()) if images else split_name(name)


def patient_by_path(parents: Sequence[str], name: str, is_2d_image: bool = False) -> str:
    """Derives a patient id from a path, the same for a folder and for a table of that folder."""
    # 2D images are often numbered afresh in each split, while a volume's name is usually an id.
    held_out = [split for split in map(split_of_folder, parents) if split and split != "train"]
    path = "/".join([*held_out * is_2d_image, *informative_folders(tuple(parents)), name])
    match = PATIENT_NAMES.search(path)
    return match[0] if match else path


def path_in(folder: Path, cell: str) -> Path:
    path = Path(cell.replace("\\", "/"))
    # CheXpert's paths begin with the name of the folder that holds the table.
    from_parent = path.parts[:1] == (folder.name,) and not (folder / folder.name).exists()
    return absolute((folder.parent if from_parent else folder) / path)


def _key(name: str) -> str:
    """Normalises a name: Windows ignores case, and macOS stores accents as separate characters."""
    return unicodedata.normalize("NFC", name).casefold()


def id_key(name: str) -> str:
    """Also ignores what a spreadsheet does to a number: it turns 00002 into 2, or into 2.0."""
    number = re.fullmatch(r"([0-9]+)(\.0)?", name)
    return (number[1].lstrip("0") or "0") if number else _key(name)


class TablePaths:
    def __init__(self, table: Path, cells: Iterable[str]) -> None:
        self._table = table
        self._listings: dict[Path, dict[str, list[Path]]] = {}
        self._prefix_lengths: dict[tuple[str, ...], int] = {}
        """The number of leading parts to drop from a drive's paths: the fewest for any row."""
        for cell in (text for text in cells if text[1:2] == ":" or text.startswith("\\\\")):
            parts = PureWindowsPath(cell).parts
            starts = range(1, self._prefix_lengths.get(parts[:2], len(parts)))
            if start := next((n for n in starts if self._match(table.parent, parts[n:])), None):
                self._prefix_lengths[parts[:2]] = start

    def holds_ids(self, cells: Iterable[str]) -> bool:
        """Returns whether a column holds bare names of files in sub-folders of the table's."""
        folder = self._table.parent
        return not any(
            "/" in cell or "\\" in cell or self._match(folder, [cell]) for cell in cells if cell
        )

    def find(self, cell: str, row: int, is_id: bool = False, is_mask: bool = False) -> Path:
        folder, where = self._table.parent, f"(row {row} of {self._table.name})"
        path = path_in(folder, cell)
        try:
            if not is_id and path.exists():
                return path
        except OSError as error:
            raise damaged(path, error) from None
        if is_id:
            matches = self._by_name.get(_key(cell)) or self._by_number.get(id_key(cell), [])
            same_kind = [file for file in matches if is_among_masks(file, folder) == is_mask]
            matches = same_kind or (matches if is_mask else [])
        elif (windows_path := PureWindowsPath(cell)).drive:
            # The table was written on another machine, and its folder has moved since.
            start = self._prefix_lengths.get(windows_path.parts[:2], 0)
            matches = self._match(folder, windows_path.parts[start:])
        else:
            is_inside = path.is_relative_to(folder)
            matches = self._match(folder, path.relative_to(folder).parts) if is_inside else []
            if not (matches or names.has_suffix(path, names.SCANS)):
                matches = [*filter(Path.exists, (Path(f"{path}{end}") for end in names.SCANS))]
        if len(matches) > 1:
            both = " or ".join(map(pretty_path, matches[:2]))
            raise UnusableFile(path, f"{where} could be {both}. Write its full path.")
        if not matches:
            raise UnusableFile(path, f"{where} does not exist. {_hint(path)}")
        return matches[0]

    def _match(self, folder: Path, parts: Iterable[str]) -> list[Path]:
        """Returns the paths under `folder` that match `parts`, ignoring case and Unicode form."""
        matches = [folder]
        for part in parts:
            matches = [
                path for parent in matches for path in self._listing(parent).get(_key(part), [])
            ]
        return matches

    def _listing(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._listings:
            listing = self._listings[folder] = defaultdict(list)
            for path in sorted(folder.glob("*")):
                listing[_key(path.name)].append(path)
        return self._listings[folder]

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        index: dict[str, list[Path]] = defaultdict(list)
        files = files_under(folder := self._table.parent)
        # ISIC's downloads unpack to a folder of ground truth beside a folder of images.
        if names_masks(folder.name) and not any(names.has_suffix(f, names.SCANS) for f in files):
            files = files_under(folder.parent)
        scans = [file for file in files if not file.suffix or names.has_suffix(file, names.SCANS)]
        for path in scans:
            for name in {path.name, names.stem(path)}:
                index[_key(name)].append(path)
        # An id may also name the folder of a DICOM series.
        slices = (file for file in scans if not (names.is_volume(file) or names.is_2d_image(file)))
        for series in {file.parent for file in slices}:
            index[_key(series.name)].append(series)
        return index

    @cached_property
    def _by_number(self) -> dict[str, list[Path]]:
        index: dict[str, list[Path]] = defaultdict(list)
        for name in filter(str.isdecimal, self._by_name):
            index[id_key(name)] += self._by_name[name]
        return index


def _hint(missing: Path) -> str:
    # Only likely names are tried: comparing every missing file with a whole folder is O(n²).
    likely = [names.stem(missing) + suffix for suffix in names.SCANS]
    likely += [f"images/{name}" for name in likely]
    present = [name for name in likely if (missing.parent / name).exists()]
    return f"Did you mean {present[0]}?" if present else "Correct the path, or remove the row."
