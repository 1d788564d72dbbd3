"""`medloom cache`"""

import shutil
from dataclasses import dataclass
from pathlib import Path

from medloom.core.results import Result
from medloom.data.cache import cache_folder, cache_subfolders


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
    folders = [folder for folder in cache_subfolders() if folder.is_dir()]
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    size = sum(path.stat().st_size for path in files)
    if not clear:
        return CacheResult(cache_folder(), size, 0)
    for folder in folders:
        shutil.rmtree(folder)
    return CacheResult(cache_folder(), 0, size)
