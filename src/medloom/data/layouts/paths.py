"""From what a table's cell says to the file that it means."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PureWindowsPath

from medloom.data.layouts.folder_names import is_among_masks
from medloom.data.layouts.walking import files_under
from medloom.io import names
from medloom.io.files import UnusableFile, absolute, pretty_path


def path_in(folder: Path, written: str) -> Path:
    path = Path(written.replace("\\", "/"))
    # CheXpert's paths begin with the name of the table's own folder.
    from_above = path.parts[:1] == (folder.name,) and not (folder / folder.name).exists()
    return absolute((folder.parent if from_above else folder) / path)


def _key(name: str) -> str:
    """Windows ignores letter case, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name).casefold()


class TablePaths:
    def __init__(self, table: Path, cells: Iterable[str]) -> None:
        self._table = table
        self._listings: dict[Path, dict[str, list[Path]]] = {}
        self._left_behind: dict[tuple[str, ...], int] = {}
        """How many parts of a drive's paths lie above the table: as few as any row needs."""
        for cell in (own for own in cells if own[1:2] == ":" or own.startswith("\\\\")):
            parts = PureWindowsPath(cell).parts
            starts = range(1, self._left_behind.get(parts[:2], len(parts)))
            if start := next((n for n in starts if self._spelt(table.parent, parts[n:])), None):
                self._left_behind[parts[:2]] = start

    def holds_ids(self, cells: Iterable[str]) -> bool:
        """Whether a column has bare names, of files that lie in some folder below the table."""
        folder = self._table.parent
        return not any(
            "/" in own or "\\" in own or self._spelt(folder, [own]) for own in cells if own
        )

    def find(self, written: str, row: int, is_id: bool = False, is_mask: bool = False) -> Path:
        folder, where = self._table.parent, f"(row {row} of {self._table.name})"
        path = path_in(folder, written)
        if not is_id and path.exists():
            return path
        if is_id:
            found = self._by_name.get(_key(written), [])
            fitting = [own for own in found if is_among_masks(own, folder) == is_mask]
            found = fitting or (found if is_mask else [])
        elif (foreign := PureWindowsPath(written)).drive:
            # The folder has moved from the machine that the table was made on.
            found = self._spelt(
                folder, foreign.parts[self._left_behind.get(foreign.parts[:2], 0) :]
            )
        else:
            below = path.is_relative_to(folder)
            found = self._spelt(folder, path.relative_to(folder).parts) if below else []
            found = found or [
                own
                for end in names.SCANS
                if (own := Path(f"{path}{end}")).exists()
                and not names.has_suffix(path, names.SCANS)
            ]
        if len(found) > 1:
            both = " or ".join(map(pretty_path, found[:2]))
            raise UnusableFile(path, f"{where} could be {both}. Write its whole path.")
        if not found:
            raise UnusableFile(path, f"{where} does not exist. {_remedy(path)}")
        return found[0]

    def _spelt(self, folder: Path, parts: Iterable[str]) -> list[Path]:
        found = [folder]
        for part in parts:
            found = [own for parent in found for own in self._listing(parent).get(_key(part), [])]
        return found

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
            own
            for own in files_under(self._table.parent)
            if not own.suffix or names.has_suffix(own, names.SCANS)
        ]
        for path in scans:
            for name in {path.name, names.stem(path)}:
                index[_key(name)].append(path)
        # An id may also name the folder of a DICOM series.
        for folder in {
            own.parent for own in scans if not (names.is_volume(own) or names.is_2d_image(own))
        }:
            index.setdefault(_key(folder.name), []).append(folder)
        return index


def _remedy(missing: Path) -> str:
    # Only a few likely names: comparing each missing file with a whole folder takes n² time.
    likely = [names.stem(missing) + suffix for suffix in names.SCANS]
    likely += [f"images/{name}" for name in likely]
    present = [name for name in likely if (missing.parent / name).exists()]
    return f"Did you mean {present[0]}?" if present else "Correct the path, or remove the row."
