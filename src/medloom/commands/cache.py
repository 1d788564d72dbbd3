"""`medloom cache`"""

import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from medloom.core.results import Result
from medloom.data.cache import cache_folder, cache_subfolders
from medloom.io.files import PARTIAL

_ENTRY_NAME = re.compile(rf"[0-9a-f]{{32}}|{re.escape(PARTIAL)}.*")
"""An entry is named by a hash of its key. Any other file in the cache is the user's."""


@dataclass(frozen=True)
class CacheResult(Result):
    folder: Path
    size_bytes: int
    cleared_bytes: int

    def __str__(self) -> str:
        cleared = f"; {self.cleared_bytes / 1e6:,.1f} MB were cleared" if self.cleared_bytes else ""
        return f"{self.folder} holds {self.size_bytes / 1e6:,.1f} MB{cleared}"


def cache(*, clear: bool = False) -> CacheResult:
    """Locate and measure the cache of decoded scans. Clear it only while no run is active."""
    entries = [
        path
        for folder in cache_subfolders()
        for path in folder.glob("*")
        if _ENTRY_NAME.fullmatch(path.name) and not path.is_symlink()
    ]
    files = (path for entry in entries for path in (entry, *entry.rglob("*")) if path.is_file())
    size = sum(path.stat().st_size for path in files)
    if not clear:
        return CacheResult(cache_folder(), size, 0)
    for entry in entries:
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    for folder in cache_subfolders():
        with suppress(OSError):  # it holds a file of the user's
            folder.rmdir()
    return CacheResult(cache_folder(), 0, size)
