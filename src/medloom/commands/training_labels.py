"""The labels that a run learns, and whether there is anything to learn."""

from collections import defaultdict
from collections.abc import Sequence

from medloom.core.console import warn
from medloom.core.errors import UserError
from medloom.data.cases import Case
from medloom.data.classes import Classes, present_in
from medloom.data.labels import Labels, label_key
from medloom.data.survey import CheckedCase, labels_of
from medloom.io.files import shown

MOST_WORDS_IN_A_NAME = 5


def mask_labels(train: Sequence[CheckedCase]) -> Labels:
    labels = labels_of(train)
    present = {label_key(case.labels[value]) for case in train for value in case.facts.mask_values}
    if not present:
        raise UserError(
            "every training mask is empty, so there is nothing to learn. Check the masks."
        )
    if absent := [name for name in labels.values() if label_key(name) not in present]:
        warn(f"no training mask holds {', '.join(absent)}, so the model cannot learn to find that.")
    return labels


def refuse_overlaps(cases: Sequence[CheckedCase], recipe: str) -> None:
    for own in cases:
        for first, second, *_ in own.facts.overlaps.values():
            raise UserError(
                f"in {shown(own.case.mask or own.case.images[0])}, {own.labels[first]} and "
                f"{own.labels[second]} overlap, but {recipe} gives a voxel one label. "
                "Give each value its own name, or train sat-small, whose masks may overlap."
            )


def names_to_keep(train: Sequence[Case], classes: Classes) -> Labels:
    """Those that an image-text model asks for by default. Free text must not reach its folder."""
    patients: dict[str, set[object]] = defaultdict(set)
    for case in train:
        for name in present_in(case):
            patients[label_key(name)].add(case.patient_key)
    sizes = [len(patients[label_key(name)]) for name in classes.names]
    wordy = any(len(name.split()) > MOST_WORDS_IN_A_NAME for name in classes.names)
    if wordy or 2 * sizes.count(1) > len(sizes):
        warn(
            "the labels look like free text: they are long, or mostly one patient's. "
            "The model will not keep their names, so `predict` will need --prompt."
        )
        return {}
    return dict(enumerate(classes.names))


def check_classes(train: Sequence[Case], everything: Sequence[Case]) -> None:
    classes = Classes.of(train)
    truth = classes.truth(train)
    if not (truth == 0).any():
        cause = (
            f"every training case has the same class, {' and '.join(classes.names)}"
            if classes.names
            else "no training case has any of the findings"
        )
        raise UserError(
            f"{cause}. With only one class there is nothing to tell apart: give cases of at "
            "least two classes, or name another column with --set data.columns.label=NAME."
        )
    if len(train) > 4 and not classes.multi_label and len(classes.names) > len(train) / 2:
        warn(
            f"there are {len(classes.names):,} classes for {len(train):,} training cases, such as "
            f"{classes.names[0]}. Check that those are labels, and not patients or measurements."
        )
    if classes.multi_label and (rivals := [own for own in train if not own.source.multi_label]):
        warn(f"the classes of {shown(rivals[0].source.path)} are learnt as findings too.")
    known = set(map(label_key, classes.names))
    held_out = {name for case in everything for name in present_in(case)}
    if unknown := sorted(name for name in held_out if label_key(name) not in known):
        warn(f"no training case has {', '.join(unknown)}, so the model cannot learn that.")
