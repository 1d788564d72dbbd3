"""Where decoded scans are kept between runs. Any of it may be deleted while nothing runs."""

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
from medloom.io.formats.itk import data_files, is_itk

Kind = Literal["surveys", "prepared", "images"]

# Raise it whenever reading or preparing a scan gives another result, so that old entries miss.
_REVISION = 5

# Each thread holds a few copies of a scan.
READER_THREADS = min(4, os.cpu_count() or 1)

T = TypeVar("T")


def cache_folder() -> Path:
    return absolute(os.environ.get("MEDLOOM_CACHE") or user_cache_path("medloom"))


def entry_path(kind: Kind, key: str) -> Path:
    """`key` spells out everything that the entry depends on."""
    name = hashlib.sha256(f"{_REVISION}/{key}".encode()).hexdigest()[:32]
    return cache_folder() / f"medloom-{kind}" / name


def file_states(case: Case) -> list[object] | None:
    """Changes when any of the case's files does. None if one cannot be reached."""
    masks = [case.mask, *(own.path for own in case.structures)]
    masks += (own.path for own in case.pieces or ())
    paths = [*case.images, *filter(None, masks if case.mask else ())]
    try:
        files = [
            *map(str, paths),
            *(str(data) for own in filter(is_itk, paths) for data in data_files(own)),
        ]
        files += (file for series in case.series for file in series.files)
        stats = {file: os.stat(file) for file in files}  # noqa: PTH116
    except (OSError, UserError):
        return None
    # The change time also catches a file that was replaced with its dates kept.
    states = [(file, own.st_size, own.st_mtime_ns, own.st_ctime_ns) for file, own in stats.items()]
    return [*states, *(own.frames for own in case.series)]


def check_cache() -> None:
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_folder()).close()
    except OSError as error:
        raise UserError(
            f"the cache {cache_folder()} cannot be written: {error.strerror}. "
            "Set MEDLOOM_CACHE to a folder that can."
        ) from None


def fill_cache(ensure: Callable[[T], None], entries: Sequence[T]) -> None:
    """The processes that share a cache folder share this work. Each node may have its own."""
    sharing = _ranks_with_this_cache()
    own = entries[sharing.index(ranks.rank()) :: len(sharing)]
    map_in_threads("Caching", ensure, own, READER_THREADS)
    ranks.wait_for_all()


def _ranks_with_this_cache() -> list[int]:
    """One path may be two disks, so each process looks for the others' marks."""
    if ranks.world_size() == 1:
        return [0]
    with tempfile.NamedTemporaryFile(dir=cache_folder(), prefix=".mark-") as mark:
        marks = ranks.gather(Path(mark.name).name, patiently=True)
        views = ranks.gather([(cache_folder() / own).exists() for own in marks])
    return [rank for rank, view in enumerate(views) if view == views[ranks.rank()]]


def cache_subfolders() -> list[Path]:
    """Only these are medloom's: `MEDLOOM_CACHE` may name a folder that holds other things."""
    return [cache_folder() / f"medloom-{kind}" for kind in get_args(Kind)]


CHECKSUM_BYTES = 4
_SEALED = zlib.crc32(bytes(CHECKSUM_BYTES))
"""The CRC of any content that is followed by its own."""


@contextmanager
def writing_with_checksum(path: Path) -> Iterator[Path]:
    """Like `replacing`, for a file that can be made again, and so need not wait for the disk."""
    with replacing(path, synced=False) as unsealed:
        yield unsealed
        seal = _checksum(unsealed).to_bytes(CHECKSUM_BYTES, "little")
        with unsealed.open("ab") as file:
            file.write(seal)


def checksum_matches(path: Path) -> bool:
    try:
        return _checksum(path) == _SEALED
    except OSError:
        return False


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb", buffering=0) as file:
        for block in iter(partial(file.read, 2**18), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum
