"""Where decoded scans are kept between runs. Any of it may be deleted while nothing runs."""

import hashlib
import os
import tempfile
from pathlib import Path
from typing import Literal, get_args

from platformdirs import user_cache_path

from medloom.core.errors import UserError
from medloom.io.files import absolute

Kind = Literal["surveys", "prepared", "images"]

# Raise it whenever reading or preparing a scan gives another result, so that old entries miss.
_REVISION = 1


def cache_folder() -> Path:
    return absolute(os.environ.get("MEDLOOM_CACHE") or user_cache_path("medloom"))


def entry_path(kind: Kind, key: str) -> Path:
    """`key` spells out everything that the entry depends on."""
    name = hashlib.sha256(f"{_REVISION}/{key}".encode()).hexdigest()[:32]
    return cache_folder() / f"medloom-{kind}" / name


def check_cache() -> None:
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_folder()).close()
    except OSError as error:
        raise UserError(
            f"the cache {cache_folder()} cannot be written: {error.strerror}. "
            "Set MEDLOOM_CACHE to a folder that can."
        ) from None


def own_folders() -> list[Path]:
    """Only these are medloom's: `MEDLOOM_CACHE` may name a folder that holds other things."""
    return [cache_folder() / f"medloom-{kind}" for kind in get_args(Kind)]
