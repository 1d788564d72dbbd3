"""Which structures a text-prompted model is asked for, and warnings about those it may not know."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import chain

import torch.nn.functional as F

from medloom.core.console import note, warn
from medloom.core.errors import UserError, listing
from medloom.data.checks import CheckedCase
from medloom.data.labels import label_key
from medloom.data.terms import terms_of
from medloom.tasks.prompted_segmentation.model import TermModel
from medloom.tasks.prompts import Prompt, require_scorable

FAR = 0.4
"""A prompt is far from a term beyond this fraction of the median distance between trained terms.

A fixed cosine would not do: one text encoder's vectors lie much closer together than another's.
"""
NEAREST_SHOWN = 3

AnnotatedTerms = dict[Hashable, set[str]]
"""The terms that some mask holds, for each data set."""


def annotated_terms(cases: Iterable[CheckedCase], rename: Mapping[str, str]) -> AnnotatedTerms:
    """A label that a data set lists, but that none of its masks holds, is not annotated there."""
    annotated: AnnotatedTerms = defaultdict(set)
    for checked in cases:
        source, present = checked.case.source, {*checked.stats.mask_values}
        terms = terms_of(source, rename).items()
        annotated[source.key] |= {term for term, values in terms if present & {*values}}
    return annotated


def prompts_for_scoring(
    model: TermModel,
    given: Sequence[Prompt],
    cases: Sequence[CheckedCase],
    annotated: AnnotatedTerms,
) -> Sequence[Prompt]:
    """Without given prompts, these are the data's labels that the model was trained on."""
    listed: dict[Hashable, tuple[str, dict[str, None]]] = {}
    for source in {id(checked.case.source): checked.case.source for checked in cases}.values():
        terms = dict.fromkeys(terms_of(source, model.settings.terms.rename))
        listed.setdefault(source.key, (source.name, {}))[1].update(terms)
    labels = {term: None for _, terms in listed.values() for term in terms}
    require_scorable(given, labels)
    trained = {*map(label_key, model.info.labels.values())} or labels
    if not (prompts := given or [Prompt(term) for term in labels if term in trained]):
        raise UserError(
            f"the model was trained on none of the data's labels ({', '.join(labels)}). "
            'Say what each is, with --prompt "LABEL=your words".'
        )
    asked = {label_key(prompt.name) for prompt in prompts}
    for key, (name, terms) in listed.items():
        if absent := sorted(terms.keys() & asked - annotated[key]):
            warn(
                f"no scored mask of {name} holds {', '.join(absent)}. There that is taken as "
                "not annotated, and is not scored."
            )
    return prompts


def warn_of_untrained(model: TermModel, texts: Sequence[str]) -> None:
    model.tokenizer.warn_of_truncation(texts, "prompts")
    synonyms = chain(*model.settings.terms.synonyms.values())
    trained = [*dict.fromkeys(map(label_key, (*model.info.labels.values(), *synonyms)))]
    if not trained or not (new := [text for text in texts if text not in trained]):
        return
    known = F.normalize(model.pooled(trained))
    median_distance = F.pdist(known.cpu()).median() ** 2 / 2 if len(known) > 1 else 0
    nearest = (F.normalize(model.pooled(new)) @ known.T).topk(min(NEAREST_SHOWN, len(trained)))
    far, near = [], []
    for text, cosines, indices in zip(new, *nearest, strict=True):
        terms = [trained[index] for index in indices]
        if 1 - cosines[0].item() > FAR * median_distance:
            far.append(f"{text}: the nearest are {', '.join(terms)}")
        else:
            near.append(f"{text}: much like {terms[0]}")
    if near:
        note(f"Untrained terms may get a similar term's mask\n{listing(near)}")
    if far:
        warn(
            "these prompts are far from every term that the model was trained on, so their "
            f"masks may show anything\n{listing(far)}"
        )
