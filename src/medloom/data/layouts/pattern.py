"""Patterns such as `study/{patient}/{case}_{channel}.nii.gz`: matching them, and proposing them."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path

from medloom.data.layouts.words import split_in
from medloom.io import names
from medloom.io.files import UnusableFile, pretty_path

Fields = dict[str, str]
"""The text that each field of a pattern matched."""

KNOWN_FIELDS = ("case", "patient", "channel", "split", "label", "modality", "structure")
_OTHER_SPELLINGS = {"class": "label", "subject": "patient"}
_TOKEN = re.compile(r"(\{[^{}/]*\}|(?<=/)\*\*/|\*+)")
_FIELD = re.compile(r"\{([^\W\d]\w*)(?::([^:]+))?\}")
_RUNS = re.compile(r"\d+|[^\W\d_]+|.", re.DOTALL)
MAX_OPEN_FIELDS = 8
"""The limit for one name, since the time to reject a name grows steeply with their number."""


def is_pattern(path: Path) -> bool:
    """A file or folder that exists is never a pattern, whatever its name."""
    return bool(re.search(r"[{*]", str(path))) and not os.path.lexists(path)


class Pattern:
    """A field matches as much of one name as it can. `*` does too, and `**/` matches folders."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.root = next(folder for folder in path.parents if not is_pattern(folder))
        self.choices: dict[str, list[str]] = {}
        """The fields in their order, each with the values of `{name:a|b}`, if it lists any."""
        if any(len(_TOKEN.findall(part)) > MAX_OPEN_FIELDS for part in path.parts):
            raise UnusableFile(path, f"has over {MAX_OPEN_FIELDS} fields in one name. Use fewer.")
        parts = _TOKEN.split(self._relative(path))
        self._regex = re.compile(
            "".join(self._token(p) if n % 2 else self._literal(p) for n, p in enumerate(parts))
        )

    def _relative(self, path: Path) -> str:
        return "/" + "/".join(path.parts[len(self.root.parts) :])

    def _literal(self, text: str) -> str:
        if "{" in text or "}" in text:
            raise UnusableFile(self.path, "has a brace without its pair. Write a field as {case}.")
        return re.escape(text)

    def _token(self, token: str) -> str:
        if token.startswith("*"):
            return "(?:[^/]+/)*" if token == "**/" else "[^/]*"
        if not (field := _FIELD.fullmatch(token)):
            raise UnusableFile(
                self.path,
                f"has the field {token}. Write a name, as in {{case}}, or a name with its values, "
                "as in {channel:t1|t2}.",
            )
        name = _OTHER_SPELLINGS.get(field[1].lower(), field[1].lower())
        if name in self.choices:
            return f"(?P={name})"
        # A misspelt {patient} would become a plain column, and let a patient into two splits.
        if name not in KNOWN_FIELDS and (near := get_close_matches(name, KNOWN_FIELDS, 1, 0.8)):
            raise UnusableFile(self.path, f"has the field {token}. Did you mean {{{near[0]}}}?")
        self.choices[name] = field[2].split("|") if field[2] else []
        return f"(?P<{name}>{'|'.join(map(re.escape, self.choices[name])) or '[^/]+'})"

    def fields_of(self, path: Path) -> Fields | None:
        match = path.is_relative_to(self.root) and self._regex.fullmatch(self._relative(path))
        return match.groupdict() if match else None


def pattern_of(paths: Sequence[Path], root: Path, folders: Mapping[str, str] = {}) -> Path:
    """Proposes a pattern for the paths that are as deep as the first.

    What differs between them becomes a field. `folders` gives the field of some folders by name.
    """
    first = paths[0].parts[len(root.parts) : -1]
    alike = [path for path in paths if len(path.parts) == len(paths[0].parts)]
    columns = [[path.parts[len(root.parts) + n] for path in alike] for n in range(len(first))]
    stems = [*map(names.stem, alike)]
    start, end = _common_ends(stems)
    cases = [stem[len(start) : len(stem) - len(end)] for stem in stems]
    if any(cases) and not all(cases):  # a field cannot be empty
        start, end, cases = "", "", stems
    parts: list[str] = []
    for name, column in zip(first, columns, strict=True):
        if column == cases or (not any(cases) and len({*column}) == len(column) > 1):
            field = "case"
        else:
            field = folders.get(name) or ("split" if split_in(name) else f"folder{len(parts) + 1}")
        parts.append(f"{{{field}}}" if len({*column}) > 1 else name)
    stem = f"{start}{{case}}{end}" if any(cases) else stems[0] if "{case}" in parts else "{case}"
    suffixes = {path.name.removeprefix(text) for path, text in zip(alike, stems, strict=True)}
    return root.joinpath(*parts, stem + (suffixes.pop() if len(suffixes) == 1 else ".*"))


def pairing_patterns(
    scans: Sequence[Path], masks: Sequence[Path], all_masks: Collection[Path], root: Path
) -> str | None:
    """Proposes the arguments that give each of `masks` a scan, if they would really do so."""
    if not (scans and masks):
        return None
    paths = pattern_of(scans, root), pattern_of(masks, root)
    try:
        of_scans, of_masks = map(Pattern, paths)
    except UnusableFile:  # a file's name has braces
        return None
    shared = sorted(of_scans.choices.keys() & of_masks.choices.keys())

    def keys(pattern: Pattern, files: Iterable[Path]) -> Counter[tuple[str, ...]]:
        found = (fields for fields in map(pattern.fields_of, files) if fields is not None)
        return Counter(tuple(fields[name] for name in shared) for fields in found)

    mask_keys, scan_keys = keys(of_masks, all_masks), keys(of_scans, scans)
    others = (path for path in all_masks if of_masks.fields_of(path) is None)
    pairs = all(count == scan_keys[key] == 1 for key, count in mask_keys.items())
    works = shared and mask_keys and pairs and not keys(of_scans, others)
    return as_arguments(*paths) if works else None


def _common_ends(stems: Sequence[str]) -> tuple[str, str]:
    """Returns the whole words and numbers with which all the names begin and end."""
    runs = [_RUNS.findall(stem) for stem in stems]
    start = os.path.commonprefix(runs)  # noqa: RUF071
    end = os.path.commonprefix([name[len(start) :][::-1] for name in runs])  # noqa: RUF071
    return "".join(start), "".join(end[::-1])


def as_arguments(scans: Path, masks: Path | None = None) -> str:
    """Returns the patterns as they are typed in a shell."""
    setting = ["--set", f"data.masks={pretty_path(masks)}"] if masks else []
    return shlex.join([pretty_path(scans), *setting])
