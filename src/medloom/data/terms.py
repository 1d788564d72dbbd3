"""Labels as terms: the words by which a model that reads text knows each structure."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from medloom.core.errors import UserError, did_you_mean
from medloom.core.seeds import stable_hash
from medloom.data.cases import Source
from medloom.data.checks import CheckedCase
from medloom.data.labels import label_key
from medloom.io.files import pretty_path


def terms_of(source: Source, rename: Mapping[str, str]) -> dict[str, list[int]]:
    """The source's labels under each term. Several that are renamed alike make one structure."""
    words = {label_key(label): term for label, term in rename.items()}
    terms = defaultdict(list)
    for value, label in (source.labels or {}).items():
        in_set = label_key(f"{source.name}/{label}")
        terms[label_key(words.get(in_set) or words.get(label_key(label)) or label)].append(value)
    return terms


def check_terms(
    cases: Sequence[CheckedCase], rename: Mapping[str, str], inherited: Mapping[str, str]
) -> None:
    """Every label must be words, and every renaming that is not `inherited` must find its label."""
    labels = set()
    for own in {id(own.case.source): own for own in cases}.values():
        source = own.case.source
        for label in own.labels.values():
            labels |= {label_key(label), label_key(f"{source.name}/{label}")}
        if mute := [term for term in terms_of(source, rename) if not any(map(str.isalpha, term))]:
            raise UserError(
                f"{pretty_path(source.path)} has the label {mute[0]}, but a prompt needs words. "
                f'Name it in a labels.json, or with --set "terms.rename.{mute[0]}=liver".'
            )
    for label in rename.keys() - inherited.keys():
        if label_key(label) not in labels:
            raise UserError(
                f"terms.rename names {label}, which is no label. {did_you_mean(label, labels)}"
            )


HELD_OUT_ONE_IN = 10


@dataclass(frozen=True)
class Statement:
    """A term with its definition or a synonym, or related to another term."""

    kind: Literal["definition", "synonym", "relation"]
    term: str
    text: str
    """The definition, the synonym, or the other term."""
    relation: str = ""
    file: str = ""
    """The name of the file that it is from."""


def is_held_out(term: str, labels: Collection[str]) -> bool:
    """By a hash, so alike in every run. `labels`, as keys, are learnt from masks anyway."""
    key = label_key(term)
    return stable_hash(key) % HELD_OUT_ONE_IN == 0 and key not in labels


def split_statements(
    statements: Sequence[Statement], labels: Collection[str]
) -> tuple[list[Statement], list[Statement]]:
    """Those to train on, and the held-out terms' own.

    One that has a held-out term as its synonym, or as the other end of a relation, is in neither.
    """
    keys = {*map(label_key, labels)}
    named = {own.term for own in statements}
    named |= {own.text for own in statements if own.kind == "relation"}
    held = {label_key(term) for term in named if is_held_out(term, keys)}
    train = [own for own in statements if held.isdisjoint(map(label_key, (own.term, own.text)))]
    return train, [own for own in statements if label_key(own.term) in held]
