"""Files that end in their own checksum, so that damage anywhere in them shows."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from medloom.io.files import replacing

SEAL_BYTES = 4
_SEALED = zlib.crc32(bytes(SEAL_BYTES))
"""The CRC of any content that is followed by its own."""


@contextmanager
def sealing(path: Path) -> Iterator[Path]:
    """Like `replacing`, for a file that can be made again, and so need not wait for the disk."""
    with replacing(path, synced=False) as unsealed:
        yield unsealed
        seal = _checksum(unsealed).to_bytes(SEAL_BYTES, "little")
        with unsealed.open("ab") as file:
            file.write(seal)


def is_sealed(path: Path) -> bool:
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
