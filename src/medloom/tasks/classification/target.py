"""The ground truth of classification: the classes that each whole case has."""

from collections.abc import Sequence
from typing import Any

from medloom.core.console import warn
from medloom.core.errors import UserError
from medloom.data.cases import Case
from medloom.data.checks import CheckedCase
from medloom.data.labels import Classes, Labels, are_measurements, classes_of, label_key
from medloom.data.training_data import TrainingData
from medloom.io.files import pretty_path
from medloom.io.model_folder import ModelInfo
from medloom.tasks.targets import Target


class ClassTarget(Target):
    noun = "a label"
    missing = (
        "no scan has a label. Give the folder above the classes' folders, or a table with a "
        "`label` column or a 0/1 column for each label. --set data.columns.label=NAME names any "
        "other column."
    )

    def is_in(self, case: Case) -> bool:
        return case.class_labels is not None

    def labels(self, train: Sequence[CheckedCase], all_cases: Sequence[Case]) -> Labels:
        cases = [checked.case for checked in train]
        _check_classes(cases, all_cases)
        return dict(enumerate(Classes.of(cases).names))

    def identity(
        self, train: Sequence[CheckedCase], labels: Labels, classes: Classes
    ) -> list[object]:
        return [labels, classes.truth([checked.case for checked in train]).tolist()]

    def summary(self, data: TrainingData[Any], info: ModelInfo) -> dict[str, str]:
        if not data.labels:
            return {}
        counts = zip(data.classes.names, (data.train_truth == 1).sum(0), strict=True)
        heading = "labels (multi-label)" if data.classes.multi_label else "classes"
        return {heading: ", ".join(f"{name} ({count:,})" for name, count in counts)}


def _check_classes(train: Sequence[Case], all_cases: Sequence[Case]) -> None:
    classes = Classes.of(train)
    truth = classes.truth(train)
    if not (truth == 0).any():
        cause = (
            f"every training case has the same class, {' and '.join(classes.names)}"
            if classes.names
            else "no training case has any of the labels"
        )
        raise UserError(
            f"{cause}. With only one class there is nothing to tell apart: give cases of at "
            "least two classes, or name another column with --set data.columns.label=NAME."
        )
    if are_measurements(classes.names):
        warn(
            f"the {len(classes.names):,} classes are all numbers, such as {classes.names[-1]}, "
            "and a classifier ignores their order. For a number, use regress-small or regress."
        )
    elif len(train) > 4 and not classes.multi_label and len(classes.names) > len(train) / 2:
        warn(
            f"there are {len(classes.names):,} classes for {len(train):,} training cases, such as "
            f"{classes.names[0]}. Check that those are labels, and not patients. "
            "To predict a measurement, use regress-small or regress."
        )
    if classes.multi_label and (sources := [c.source for c in train if not c.source.multi_label]):
        warn(f"the classes of {pretty_path(sources[0].path)} are learnt as multi-label too.")
    known = set(map(label_key, classes.names))
    held_out = {name for case in all_cases for name in classes_of(case)}
    if unknown := sorted(name for name in held_out if label_key(name) not in known):
        warn(f"no training case has {', '.join(unknown)}, so the model cannot learn that.")
