"""The labels that a run learns, and whether there is anything to learn."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations

from medloom.core.console import warn
from medloom.core.errors import UserError
from medloom.data.cases import Case
from medloom.data.checks import CheckedCase, labels_of, nesting_in
from medloom.data.classes import Classes, classes_of
from medloom.data.labels import Labels, label_key
from medloom.io.files import pretty_path

MOST_WORDS_IN_A_NAME = 5


def mask_labels(train: Sequence[CheckedCase]) -> Labels:
    labels = labels_of(train)
    present = {label_key(case.labels[value]) for case in train for value in case.stats.mask_values}
    if not present:
        raise UserError(
            "every training mask is empty, so there is nothing to learn. Check the masks."
        )
    if absent := [name for name in labels.values() if label_key(name) not in present]:
        warn(f"no training mask holds {', '.join(absent)}, so the model cannot learn to find that.")
    return labels


def warn_of_overlaps(cases: Sequence[CheckedCase], labels: Labels, recipe: str) -> None:
    """A label map can hold one label within another, but not two that cross."""
    nested = {
        frozenset(label_key(labels[own]) for own in (outer, inner))
        for outer, within in nesting_in(cases, labels).items()
        for inner in within
    }
    for own in cases:
        for pair in (pair for values in own.stats.label_sets for pair in combinations(values, 2)):
            first, second = (own.labels[value] for value in pair)
            if {label_key(first), label_key(second)} not in nested:
                return warn(
                    f"in {pretty_path(own.case.mask or own.case.images[0])}, {first} and {second} "
                    f"overlap in part, and {recipe} gives such voxels to one of them. "
                    "The masks of sat-small may overlap."
                )


def names_to_keep(train: Sequence[Case], classes: Classes) -> Labels:
    """Those that an image-text model asks for by default. Free text must not reach its folder."""
    patients: dict[str, set[object]] = defaultdict(set)
    for case in train:
        for name in classes_of(case):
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
        warn(f"the classes of {pretty_path(rivals[0].source.path)} are learnt as findings too.")
    known = set(map(label_key, classes.names))
    held_out = {name for case in everything for name in classes_of(case)}
    if unknown := sorted(name for name in held_out if label_key(name) not in known):
        warn(f"no training case has {', '.join(unknown)}, so the model cannot learn that.")
