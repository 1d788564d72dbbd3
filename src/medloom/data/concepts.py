"""What is known about terms, as pairs of texts, and which terms are held out."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from medloom.core.seeds import stable_hash
from medloom.data.labels import label_key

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
