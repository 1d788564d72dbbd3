"""File helpers: errors, paths, atomic writes, safe file names, and text, JSON and YAML."""

import gzip
import json
import os
import re
import secrets
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from medloom.core.console import warn
from medloom.core.errors import UserError
from medloom.core.seeds import stable_hash
from medloom.core.settings import Tree

PARTIAL = ".partial-"

MAX_NAME_BYTES = 255 - len(".probability.nii.gz")

MAX_TEXT_BYTES = 2**30

_SAVE_AS_UTF_8 = 'Save it as UTF-8 (in Excel, "CSV UTF-8").'
_encoding_warnings: ContextVar[dict[Path, str]] = ContextVar("encoding_warnings")

PathLike = str | os.PathLike[str]


class UnusableFile(UserError):
    """A file that cannot be used. The reason is worded to follow the file's name."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{pretty_path(path)} {reason}")
        self.path = path
        self.reason = reason

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.path, self.reason)


def damaged(path: Path, cause: object) -> UnusableFile:
    """Returns the error to show for an exception that a reader raised on this file."""
    if isinstance(cause, FileNotFoundError):
        return UnusableFile(path, "does not exist. Restore it, or correct the path.")
    if isinstance(cause, OSError) and cause.strerror:
        return UnusableFile(path, f"cannot be read: {cause.strerror}.")
    detail = " ".join(str(cause).split())[:200].rstrip(".")
    return UnusableFile(path, f"is truncated or damaged: {detail}. Copy or export it again.")


def absolute(path: PathLike) -> Path:
    # `resolve` would follow symbolic links, but a case is named after the link itself.
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100


def pretty_path(path: Path) -> str:
    """Returns the path relative to the working directory, if it is inside it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def is_occupied(path: Path) -> bool:
    """Returns whether the path is a file, or a folder that contains more than hidden files."""
    return path.is_file() or any(path.glob("[!.]*"))


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UnusableFile(
            folder, f"cannot be created as a folder ({error.strerror}). Choose another path."
        ) from None


@contextmanager
def creating(folder: Path) -> Iterator[None]:
    """Creates a folder and its parents, and afterwards removes those that have stayed empty."""
    new_folders = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    make_folder(folder)
    try:
        yield
    finally:
        with suppress(OSError):
            for path in new_folders:
                path.rmdir()


def check_writable(folder: Path) -> None:
    """Refuses a folder for --out that cannot be created or written to. It creates nothing."""
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not os.path.isdir(existing):  # noqa: PTH112
        raise UnusableFile(existing, "is a file, not a folder. Choose another --out.")
    try:
        # Permissions do not tell about a read-only disk or a name that is too long; trying does.
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=existing) as trial:
            Path(trial, folder.relative_to(existing)).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UnusableFile(
            folder, f"cannot be written to ({error.strerror}). Choose another --out."
        ) from None


@contextmanager
def replacing(path: Path, synced: bool = True) -> Iterator[Path]:
    """Yields a temporary path, whose file atomically replaces `path` once it is on disk.

    A file that is verified when read, and can be regenerated, need not be `synced`.
    """
    make_folder(path.parent)
    partial = partial_beside(path)
    try:
        yield partial
        if synced:
            sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def partial_beside(path: Path) -> Path:
    """Returns a hidden, unused name with the same extension, by which writers choose a format."""
    return path.with_name(f"{PARTIAL}{secrets.token_hex(4)}{''.join(path.suffixes[-2:])}")


def sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_text(path: Path) -> str:
    """Reads UTF-8, UTF-16, or the Windows-1252 that Excel saves in western languages."""
    from charset_normalizer import from_bytes

    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            blocks = iter(lambda: file.read(2**20), b"")
            content = b"".join(islice(blocks, MAX_TEXT_BYTES // 2**20 + 1))
    except (OSError, EOFError, zlib.error) as error:
        raise damaged(path, error) from None
    if len(content) > MAX_TEXT_BYTES:
        raise UnusableFile(path, f"is too large: it holds over {MAX_TEXT_BYTES:,} bytes. Split it.")
    # Without this restriction, a short table with a few accents is detected as Chinese.
    decoded = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=10).best()
    if decoded is None or "\0" in (text := str(decoded))[:4]:
        raise UnusableFile(path, f"is in a text encoding that cannot be read. {_SAVE_AS_UTF_8}")
    if decoded.encoding == "cp1252" and not text.isascii():
        _warn_of_encoding(path, text)
    return text


def _warn_of_encoding(path: Path, text: str) -> None:
    """Text in most other code pages is valid Windows-1252 too, so only the user can tell."""
    match = re.search(r"[^\0-\x7f]", text)
    assert match
    nearby = text[max(0, match.start() - 15) : match.end() + 15]
    word = next(word for word in re.split(r"[\0- ,;|\"]", nearby) if not word.isascii())
    message = (
        f"is not UTF-8, so its text encoding is assumed to be Windows-1252, which gives {word!r}. "
        f"Text in any other encoding is garbled. {_SAVE_AS_UTF_8}"
    )
    if (collected := _encoding_warnings.get(None)) is None:
        warn(f"{pretty_path(path)} {message}")
    else:
        collected[path] = message


@contextmanager
def collecting_encoding_warnings() -> Iterator[dict[Path, str]]:
    """Yields a dictionary that gets the warning of each file once, instead of printing it."""
    token = _encoding_warnings.set(collected := dict[Path, str]())
    try:
        yield collected
    finally:
        _encoding_warnings.reset(token)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except ValueError as error:
        raise UnusableFile(path, f"is not valid JSON: {error}. Correct the file.") from None
    if not isinstance(value, dict):
        raise UnusableFile(path, "must hold one JSON object, {...}.")
    return value


def file_name(text: str) -> str:
    """Converts a label to a file name. Characters special to a file system are escaped as %XX."""
    unsafe = r'[\x00-\x1f%/\\:*?"<>|]|^\.|[. ]$'
    name = re.sub(unsafe, lambda match: f"%{ord(match[0]):02X}", text)
    if len(encoded := os.fsencode(name)) <= MAX_NAME_BYTES:
        return name
    return f"{encoded[:200].decode(errors='ignore')}-{stable_hash(text):016x}"


class _Loader(yaml.BaseLoader):
    """Refuses a key that is given twice, where PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        lines: dict[str, int] = {}
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            line = key.start_mark.line + 1
            if key.value in lines:
                raise yaml.YAMLError(
                    f"the key {key.value} is given twice, in line {lines[key.value]} and in line "
                    f"{line}. Keep one, or merge them."
                )
            lines[key.value] = line
        return super().construct_mapping(node, deep)


def parse_yaml(text: str, origin: str) -> Any:
    """Keeps every value as text. The usual loader reads `1e-4` as text but `no` as false."""
    try:
        return yaml.load(text, Loader=_Loader)
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not valid YAML: {error}") from None


def read_yaml(path: Path) -> Tree:
    tree = parse_yaml(read_text(path), pretty_path(path))
    if not isinstance(tree, dict):
        raise UnusableFile(path, "must hold `key: value` lines, as `medloom recipes NAME` prints.")
    return tree


class _Dumper(yaml.SafeDumper):
    """Writes each list on one line, so that shapes are easy to read."""


_Dumper.add_representer(
    list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True)
)


def to_yaml(tree: Tree) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


def parse_assignments(assignments: Sequence[str]) -> Tree:
    """`--set KEY=VALUE` flags. A value is plain text, unless it is a [list] or a {mapping}."""
    values: Tree = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not (key and equals):
            raise UserError(
                f"--set {assignment} needs the form KEY=VALUE, as in --set optimizer.lr=1e-3."
            )
        is_yaml = re.match(r"\[|\{(?!\w+(:[^\s{}]+)?\}.)", value)  # `{case}.png` is a pattern
        parsed = parse_yaml(value, f"--set {key}") if is_yaml else value
        if (first := values.setdefault(key.strip(), parsed)) != parsed:
            raise UserError(f"--set gives {key} twice, as {first} and as {parsed}. Keep one.")
    return values
