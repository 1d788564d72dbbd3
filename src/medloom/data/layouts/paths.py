"""Resolves the paths and ids in a table's cells to files."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PureWindowsPath

from medloom.data.layouts.folder_tree import files_under, is_among_masks
from medloom.io import names
from medloom.io.files import UnusableFile, absolute, pretty_path


def path_in(folder: Path, cell: str) -> Path:
    path = Path(cell.replace("\\", "/"))
    # CheXpert's paths begin with the name of the folder that holds the table.
    from_parent = path.parts[:1] == (folder.name,) and not (folder / folder.name).exists()
    return absolute((folder.parent if from_parent else folder) / path)


def _key(name: str) -> str:
    """Normalises a name: Windows ignores case, and macOS stores accents as separate characters."""
    return unicodedata.normalize("NFC", name).casefold()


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
        if not is_id and path.exists():
            return path
        if is_id:
            matches = self._by_name.get(_key(cell), [])
            same_kind = [
                candidate for candidate in matches if is_among_masks(candidate, folder) == is_mask
            ]
            matches = same_kind or (matches if is_mask else [])
        elif (windows_path := PureWindowsPath(cell)).drive:
            # The table was written on another machine, and its folder has moved since.
            matches = self._match(
                folder, windows_path.parts[self._prefix_lengths.get(windows_path.parts[:2], 0) :]
            )
        else:
            is_inside = path.is_relative_to(folder)
            matches = self._match(folder, path.relative_to(folder).parts) if is_inside else []
            matches = matches or [
                file
                for suffix in names.SCANS
                if (file := Path(f"{path}{suffix}")).exists()
                and not names.has_suffix(path, names.SCANS)
            ]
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
        index = defaultdict(list)
        scans = [
            file
            for file in files_under(self._table.parent)
            if not file.suffix or names.has_suffix(file, names.SCANS)
        ]
        for path in scans:
            for name in {path.name, names.stem(path)}:
                index[_key(name)].append(path)
        # An id may also name the folder of a DICOM series.
        for folder in {
            file.parent for file in scans if not (names.is_volume(file) or names.is_2d_image(file))
        }:
            index.setdefault(_key(folder.name), []).append(folder)
        return index


def _hint(missing: Path) -> str:
    # Only likely names are tried: comparing every missing file with a whole folder is O(n²).
    likely = [names.stem(missing) + suffix for suffix in names.SCANS]
    likely += [f"images/{name}" for name in likely]
    present = [name for name in likely if (missing.parent / name).exists()]
    return f"Did you mean {present[0]}?" if present else "Correct the path, or remove the row."
