"""Reads files of terms in the formats of SAT's knowledge pre-training."""

import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel, ValidationError

from medloom.data.settings import DataSettings
from medloom.data.terms import Statement
from medloom.io.files import UnusableFile, absolute, read_json, read_text
from medloom.io.names import SCANS, has_suffix, is_hidden_or_temporary

DEFINITIONS, RELATIONS = "umls_def.csv", "umls_kg.csv"
_JSON_KEYS = ('"cleaned_definition"', '"relations"', '"synonyms"')


class _Entry(BaseModel):
    cleaned_definition: str | list[str] | None = None
    relations: list[tuple[str, str]] | None = None
    synonyms: list[str] | None = None


def term_files(source: Path) -> list[Path]:
    """Returns the source if it is a file of terms, or such files directly in a folder.

    A folder that holds volumes or 2D images has none.
    """
    if not source.is_dir():
        return [source] if _holds_terms(source) else []
    is_data_set = (source / "dataset.json").exists() or any(source.glob("*.jsonl"))
    if is_data_set or any(has_suffix(path, SCANS) for path in source.rglob("*")):
        return []
    return sorted(path for path in source.iterdir() if _holds_terms(path))


def _holds_terms(path: Path) -> bool:
    if is_hidden_or_temporary(path.name) or not path.is_file():
        return False
    if path.suffix.lower() != ".json" or path.name == "dataset.json":
        return path.name in (DEFINITIONS, RELATIONS)
    if not any(map(read_text(path).__contains__, _JSON_KEYS)):
        return False
    return all(isinstance(entry, dict) for entry in read_json(path).values())


def take_terms(settings: DataSettings) -> tuple[list[Statement], DataSettings]:
    """Returns the statements in all files of terms, and the settings without those sources."""
    files = {source: term_files(absolute(source)) for source in settings.sources}
    paths = dict.fromkeys(path for source_files in files.values() for path in source_files)
    others = tuple(source for source, source_files in files.items() if not source_files)
    statements = [statement for path in paths for statement in _read(path)]
    return statements, settings.model_copy(update={"sources": others})


def _read(path: Path) -> Sequence[Statement]:
    statements = _read_json_terms(path) if path.suffix.lower() == ".json" else _read_csv_terms(path)
    if usable := [*dict.fromkeys(entry for entry in statements if entry.term and entry.text)]:
        return usable
    raise UnusableFile(path, "has no term with a definition, a synonym or a relation. Add some.")


def _term(text: str) -> str:
    return text.strip().lower()


def _read_json_terms(path: Path) -> Iterator[Statement]:
    for name, content in read_json(path).items():
        try:
            entry = _Entry.model_validate(content)
        except ValidationError:
            raise UnusableFile(
                path,
                f'must give {name!r} as {{"cleaned_definition": TEXT, "synonyms": [TEXT], '
                '"relations": [[RELATION, TERM]]}. Correct the file.',
            ) from None
        term, definitions = _term(name), entry.cleaned_definition or ()
        for text in [definitions] if isinstance(definitions, str) else definitions:
            yield Statement("definition", term, text.strip(), file=path.name)
        for text in entry.synonyms or ():
            yield Statement("synonym", term, text.strip(), file=path.name)
        for relation, target in entry.relations or ():
            yield Statement("relation", term, _term(target), relation.strip(), path.name)


def _read_csv_terms(path: Path) -> Iterator[Statement]:
    """Skips the header row, and identifies the columns by position."""
    rows = csv.reader(io.StringIO(read_text(path), newline=""))
    try:
        next(rows, None)
        for first, second, third, *_ in filter(any, rows):
            if path.name == DEFINITIONS:
                yield Statement("definition", _term(second), third.strip(), file=path.name)
            else:
                yield Statement("relation", _term(first), _term(second), third.strip(), path.name)
    except (ValueError, csv.Error):
        raise UnusableFile(
            path, f"needs three comma-separated cells in line {rows.line_num}. Correct the file."
        ) from None
