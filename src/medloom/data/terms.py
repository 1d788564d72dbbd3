"""Labels as terms: the words by which a model that reads text knows each structure."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from medloom.core.errors import UserError, did_you_mean
from medloom.data.cases import Source
from medloom.data.labels import label_key
from medloom.data.survey import CheckedCase
from medloom.io.files import shown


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
                f"{shown(source.path)} has the label {mute[0]}, but a prompt needs words. "
                f'Name it in a labels.json, or with --set "terms.rename.{mute[0]}=liver".'
            )
    for label in rename.keys() - inherited.keys():
        if label_key(label) not in labels:
            raise UserError(
                f"terms.rename names {label}, which is no label. {did_you_mean(label, labels)}"
            )
