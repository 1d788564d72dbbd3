"""Channels that have names are matched by them, not by their place."""

from collections.abc import Sequence
from dataclasses import replace

from medloom.data.cases import Case
from medloom.io.files import UnusableFile


def in_channel_order(case: Case, wanted: Sequence[str]) -> Case:
    """The case with its channels in the wanted order. Names that it lacks go by their place."""
    own = case.channel_names
    if all(own.index(name) == place for place, name in enumerate(wanted) if name in own):
        return case
    if sorted(own) != sorted(wanted) or len(case.images) != len(own):
        raise UnusableFile(
            case.images[0],
            f"has the channels {', '.join(own)}, where {', '.join(wanted)} are needed. "
            "Give those, in that order.",
        )
    order = [own.index(name) for name in wanted]
    return replace(
        case,
        images=tuple(case.images[place] for place in order),
        modalities=tuple(case.modalities[place] for place in order),
        channel_names=tuple(wanted),
    )


def telling_names(names: Sequence[str]) -> tuple[str, ...]:
    """The names in one spelling, or none if they do not tell several channels apart."""
    keys = tuple(name.strip().lower() for name in names)
    return keys if len(set(keys)) == len(keys) > 1 else ()
