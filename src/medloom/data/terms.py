"""Terms that name labels for text-prompted models, and statements for knowledge pre-training."""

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

HELD_OUT_ONE_IN = 10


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
        if unnamed := [
            term for term in terms_of(source, rename) if not any(map(str.isalpha, term))
        ]:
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
    train = [
        entry
        for entry in statements
        if held_out.isdisjoint(map(label_key, (entry.term, entry.text)))
    ]
    return train, [entry for entry in statements if label_key(entry.term) in held_out]
