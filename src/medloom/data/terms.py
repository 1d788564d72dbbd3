"""Anatomical terms: those that name labels, and the files of SAT's knowledge pre-training."""

import csv
import io
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from medloom.core.errors import UserError, did_you_mean
from medloom.core.seeds import stable_hash
from medloom.data.cases import Source
from medloom.data.checks import CheckedCase
from medloom.data.labels import label_key
from medloom.data.settings import DataSettings
from medloom.io.files import UnusableFile, absolute, pretty_path, read_json, read_text
from medloom.io.names import SCANS, has_suffix, is_hidden_or_temporary

HELD_OUT_ONE_IN = 10
DEFINITIONS, RELATIONS = "umls_def.csv", "umls_kg.csv"
_JSON_KEYS = ('"cleaned_definition"', '"relations"', '"synonyms"')


def terms_of(source: Source, rename: Mapping[str, str]) -> dict[str, list[int]]:
    """Returns the source's label values by term. Labels renamed to the same term are merged."""
    renamed = {label_key(label): term for label, term in rename.items()}
    terms = defaultdict(list)
    for value, label in (source.labels or {}).items():
        qualified = label_key(f"{source.name}/{label}")
        term = renamed.get(qualified) or renamed.get(label_key(label)) or label
        terms[label_key(term)].append(value)
    return terms


def check_terms(
    cases: Sequence[CheckedCase], rename: Mapping[str, str], inherited: Mapping[str, str]
) -> None:
    """Checks that every term has letters, and that every renaming names an existing label.

    The renamings in `inherited` are not checked.
    """
    labels = set()
    for checked in {id(checked.case.source): checked for checked in cases}.values():
        source = checked.case.source
        for label in checked.labels.values():
            labels |= {label_key(label), label_key(f"{source.name}/{label}")}
        if unnamed := [t for t in terms_of(source, rename) if not any(map(str.isalpha, t))]:
            raise UserError(
                f"{pretty_path(source.path)} has the label {unnamed[0]}, but a prompt needs words. "
                f'Name it in a labels.json, or with --set "terms.rename.{unnamed[0]}=liver".'
            )
    for label in rename.keys() - inherited.keys():
        if label_key(label) not in labels:
            raise UserError(
                f"terms.rename names {label}, which is not a label. {did_you_mean(label, labels)}"
            )


@dataclass(frozen=True)
class Statement:
    """A term's definition, one of its synonyms, or its relation to another term."""

    kind: Literal["definition", "synonym", "relation"]
    term: str
    text: str
    """The definition, the synonym, or the other term."""
    relation: str = ""
    file: str = ""
    """The name of the file that the statement was read from."""


def is_held_out(term: str, labels: Collection[str]) -> bool:
    """Decides by a hash, so that every run holds out the same terms.

    `labels` holds label keys. They are never held out, because they are learnt from masks anyway.
    """
    key = label_key(term)
    return stable_hash(key) % HELD_OUT_ONE_IN == 0 and key not in labels


def split_statements(
    statements: Sequence[Statement], labels: Collection[str]
) -> tuple[list[Statement], list[Statement]]:
    """Returns the training statements, and the statements about held-out terms.

    A statement whose synonym or related term is held out belongs to neither.
    """
    keys = {*map(label_key, labels)}
    terms = {entry.term for entry in statements}
    terms |= {entry.text for entry in statements if entry.kind == "relation"}
    held_out = {label_key(term) for term in terms if is_held_out(term, keys)}
    train = [s for s in statements if held_out.isdisjoint(map(label_key, (s.term, s.text)))]
    return train, [entry for entry in statements if label_key(entry.term) in held_out]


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
