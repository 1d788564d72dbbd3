"""Writing files so that a crash leaves the old one whole, and naming them safely."""

import gzip
import json
import os
import re
import secrets
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from medloom.core.errors import UserError
from medloom.core.seeds import stable_hash
from medloom.core.settings import Tree

PARTIAL = ".partial-"

LONGEST_NAME = 255 - len(".probability.nii.gz")

LARGEST_TEXT = 2**30

PathLike = str | os.PathLike[str]


class UnusableFile(UserError):
    """A file that cannot be used, with the reason in words that follow its name."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{pretty_path(path)} {reason}")
        self.path = path
        self.reason = reason

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.path, self.reason)


def damaged(path: Path, cause: object) -> UnusableFile:
    """For whatever a reader raised on this file."""
    if isinstance(cause, FileNotFoundError):
        return UnusableFile(path, "does not exist. Restore it, or correct the path.")
    if isinstance(cause, OSError) and cause.strerror:
        return UnusableFile(path, f"cannot be read: {cause.strerror}.")
    words = " ".join(str(cause).split())[:200].rstrip(".")
    return UnusableFile(path, f"is truncated or damaged: {words}. Copy or export it again.")


def absolute(path: PathLike) -> Path:
    # Not `resolve`: a link's own name is the name of its case.
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100


def pretty_path(path: Path) -> str:
    """A path as short as it can be written from the working folder."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def is_occupied(path: Path) -> bool:
    """Whether a file is there, or a folder with more than hidden files in it."""
    return path.is_file() or any(path.glob("[!.]*"))


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UnusableFile(
            folder, f"cannot be made a folder ({error.strerror}). Choose another place."
        ) from None


@contextmanager
def replacing(path: Path, synced: bool = True) -> Iterator[Path]:
    """Yields a temporary path, whose file takes the place of `path` once it is on the disk.

    A file that is checked when read, and can be made again, need not be `synced`.
    """
    make_folder(path.parent)
    partial = path.with_name(f"{PARTIAL}{secrets.token_hex(4)}{''.join(path.suffixes[-2:])}")
    try:
        yield partial
        if synced:
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_text(path: Path) -> str:
    """A text file in one of the encodings that editors and spreadsheets save."""
    from charset_normalizer import from_bytes

    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            blocks = iter(lambda: file.read(2**20), b"")
            content = b"".join(islice(blocks, LARGEST_TEXT // 2**20 + 1))
    except (OSError, EOFError, zlib.error) as error:
        raise damaged(path, error) from None
    if len(content) > LARGEST_TEXT:
        raise UnusableFile(path, f"is too large: it holds over {LARGEST_TEXT:,} bytes. Divide it.")
    # Left to itself, the library takes a short table with a few accents for Chinese.
    readings = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=10)
    return str(readings.best() or "")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except ValueError as error:
        raise UnusableFile(path, f"is not valid JSON: {error}. Mend it there.") from None
    if not isinstance(value, dict):
        raise UnusableFile(path, "must hold one JSON object, {...}.")
    return value


def file_name(text: str) -> str:
    """A label as one file name. What a file system would act on is written as %XX."""
    unsafe = r'[\x00-\x1f%/\\:*?"<>|]|^\.|[. ]$'
    name = re.sub(unsafe, lambda found: f"%{ord(found[0]):02X}", text)
    if len(encoded := os.fsencode(name)) <= LONGEST_NAME:
        return name
    return f"{encoded[:200].decode(errors='ignore')}-{stable_hash(text):016x}"


# YAML in which every value is text until a setting's type converts it.
# The usual loader reads `1e-4` as text and `no` as false.


def parse_yaml(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, Loader=yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not valid YAML: {error}") from None


def read_yaml(path: Path) -> Tree:
    tree = parse_yaml(read_text(path), pretty_path(path))
    if not isinstance(tree, dict):
        raise UnusableFile(path, "must hold `key: value` lines, as `medloom recipes NAME` prints.")
    return tree


class _Dumper(yaml.SafeDumper):
    """Lists on one line, so that a shape reads as a shape."""


_Dumper.add_representer(
    list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True)
)


def to_yaml(tree: Tree) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


def parse_assignments(assignments: Sequence[str]) -> Tree:
    """`--set KEY=VALUE` flags. A value is plain text, unless it is a [list] or a {mapping}."""
    values = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not (key and equals):
            raise UserError(
                f"--set {assignment} needs the form KEY=VALUE, as in --set optimizer.lr=1e-3."
            )
        values[key.strip()] = (
            parse_yaml(value, f"--set {key}") if value.startswith(("[", "{")) else value
        )
    return values
