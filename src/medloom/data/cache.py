"""The on-disk cache of decoded scans. Any of it may be deleted while no command is running."""

import hashlib
import os
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar, get_args

from platformdirs import user_cache_path

from medloom.core import ranks
from medloom.core.console import map_in_threads
from medloom.core.errors import UserError
from medloom.data.cases import Case
from medloom.io.files import absolute, replacing
from medloom.io.scans import companion_files

Kind = Literal["surveys", "prepared", "images", "features", "pseudo-labels", "tables", "models"]

# Increase this whenever reading or preprocessing changes its output, to invalidate old entries.
_REVISION = 6

READER_THREADS = 4
"""The most threads that read scans. A `ReaderPool` uses fewer if cores or memory are short."""

T = TypeVar("T")


def cache_folder() -> Path:
    return absolute(os.environ.get("MEDLOOM_CACHE") or user_cache_path("medloom"))


def entry_path(kind: Kind, key: str) -> Path:
    """`key` must contain everything that the entry depends on."""
    name = hashlib.sha256(f"{_REVISION}/{key}".encode()).hexdigest()[:32]
    return cache_folder() / f"medloom-{kind}" / name


def file_states(case: Case) -> list[object] | None:
    """Returns a value that changes when any of the case's files does, or None if one is missing.

    A file that cannot be accessed counts as missing.
    """
    masks = [case.mask, *case.further_masks, *(structure.path for structure in case.structures)]
    masks += (piece.path for piece in case.pieces or ())
    paths = [*case.images, *filter(None, masks if case.mask else ())]
    try:
        files = [*map(str, paths)]
        files += (str(companion) for path in paths for companion in companion_files(path))
        files += (file for series in case.series for file in series.files)
        stats = {file: os.stat(file) for file in files}  # noqa: PTH116
    except (OSError, UserError):
        return None
    # The ctime also detects a file that was replaced with its modification time preserved.
    states = [
        (file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats.items()
    ]
    return [*states, *(series.frames for series in case.series)]


def check_cache() -> None:
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_folder()).close()
    except OSError as error:
        raise UserError(
            f"the cache {cache_folder()} cannot be written: {error.strerror}. "
            "Set MEDLOOM_CACHE to a writable folder."
        ) from None


def fill_cache(ensure: Callable[[T], None], entries: Sequence[T]) -> None:
    map_in_threads("Caching", ensure, own_part(entries), READER_THREADS)
    ranks.wait_for_all()


def own_part(entries: Sequence[T]) -> Sequence[T]:
    """Divides the work among the ranks that share a cache folder. Nodes may have separate ones."""
    sharing_ranks = _ranks_with_this_cache()
    return entries[sharing_ranks.index(ranks.rank()) :: len(sharing_ranks)]


def _ranks_with_this_cache() -> list[int]:
    """Each rank looks for the others' marker files, as a path's disk may differ by node."""
    if ranks.world_size() == 1:
        return [0]
    with tempfile.NamedTemporaryFile(dir=cache_folder(), prefix=".mark-") as marker:
        markers = ranks.gather(Path(marker.name).name, long_timeout=True)
        visible = ranks.gather([(cache_folder() / name).exists() for name in markers])
    return [rank for rank, seen in enumerate(visible) if seen == visible[ranks.rank()]]


def cache_subfolders() -> list[Path]:
    """Returns the folders that belong to medloom. `MEDLOOM_CACHE` may hold other files too."""
    return [cache_folder() / f"medloom-{kind}" for kind in get_args(Kind)]


CHECKSUM_BYTES = 4
_CRC_RESIDUE = zlib.crc32(bytes(CHECKSUM_BYTES))
"""The CRC-32 of any content followed by its checksum is this constant."""


@contextmanager
def writing_with_checksum(path: Path) -> Iterator[Path]:
    """Writes atomically and appends a checksum. It skips fsync, as the file can be rebuilt."""
    with replacing(path, synced=False) as temporary:
        yield temporary
        checksum = _checksum(temporary).to_bytes(CHECKSUM_BYTES, "little")
        with temporary.open("ab") as file:
            file.write(checksum)


def checksum_matches(path: Path) -> bool:
    try:
        return _checksum(path) == _CRC_RESIDUE
    except OSError:
        return False


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb", buffering=0) as file:
        for block in iter(partial(file.read, 2**18), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum
