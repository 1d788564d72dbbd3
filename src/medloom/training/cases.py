"""Selects a run's training and validation cases, and fits its preprocessing to them.

Every case is checked before the long work begins.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from medloom.core.console import note
from medloom.core.errors import UserError, counted
from medloom.core.seeds import stable_hash
from medloom.core.settings import check
from medloom.data.cases import Case, with_unique_names
from medloom.data.checks import CheckedCase, check_cases, stop_at_errors
from medloom.data.discover import discover, keep_dimensions
from medloom.data.labels import Classes, Labels
from medloom.data.patients import split_cases, with_groups
from medloom.data.preprocessing.base import Preprocessor
from medloom.data.preprocessing.registry import PREPROCESSORS
from medloom.data.settings import DataSettings
from medloom.data.splits import (
    fraction_of_patients,
    number_of_patients,
    patients_in_two_splits,
    subsample_cases,
)
from medloom.data.terms import Statement
from medloom.data.training_data import TrainingData
from medloom.io.model_folder import ModelFolder
from medloom.methods import registry
from medloom.methods.base import Training
from medloom.methods.settings import RunConfig
from medloom.tasks.targets import Target

NOTHING_TRAINED = "Nothing was trained. `medloom inspect DATA` checks the data again."


@dataclass(frozen=True)
class TrainingCases:
    target: Target
    preprocessor: type[Preprocessor[Any]]
    statements: Sequence[Statement]
    train: Sequence[CheckedCase] = ()
    val: Sequence[CheckedCase] = ()
    labels: Labels = field(default_factory=dict)
    classes: Classes = field(default_factory=lambda: Classes.of([]))
    split_rows: Sequence[dict[str, str]] = ()
    """The rows of `splits.csv`."""
    unlabelled: Sequence[Case] = ()
    """The training scans that the method may use without labels."""
    used_unlabelled: Sequence[CheckedCase] = ()

    def using(self, unlabelled: Sequence[CheckedCase]) -> "TrainingCases":
        names = {entry.case.name for entry in unlabelled}
        rows = [
            row | {"mask": "", "split": "train"} if row["case"] in names else row
            for row in self.split_rows
        ]
        return replace(self, split_rows=rows, used_unlabelled=unlabelled)

    @property
    def learnt_from(self) -> list[CheckedCase]:
        return [*self.train, *self.used_unlabelled]

    def digest(self) -> str:
        """Returns a checksum of everything in the data that affects the trained weights."""
        parts: list[object] = [
            (stats.digest, stats.mask_digest, stats.spacing_mm, stats.modalities, checked.labels)
            for checked in self.train
            for stats in [checked.stats]
        ]
        parts += self.target.identity(self.train, self.labels, self.classes)
        parts += map(repr, self.statements)
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def digests_by_name(cases: Sequence[CheckedCase]) -> dict[str, str]:
    """Returns a checksum for each case, to name those that differ from an earlier start's."""

    def digest(checked: CheckedCase) -> str:
        stats, case = checked.stats, checked.case
        parts = stats.digest, stats.mask_digest, stats.spacing_mm
        return f"{stable_hash(repr((*parts, case.class_labels, case.report))):016x}"

    return {checked.case.name: digest(checked) for checked in cases}


def select_training_cases(config: RunConfig, init: ModelFolder | None) -> TrainingCases:
    """The run keeps the number of dimensions of `init`, and its order of channels."""
    training = registry.method(config.method).training
    target, preprocessors = training.task.target, training.preprocessors
    statements, data = target.split_sources(config.data)
    if statements and not data.sources:
        return TrainingCases(target, preprocessors[0], statements)
    by_dimensions = {preprocessor.spatial_dims: preprocessor for preprocessor in preprocessors}
    dimensions, consumer = [*by_dimensions], config.recipe
    channel_order: Sequence[str] | None = ()
    if init:
        preprocessor = PREPROCESSORS[init.info.preprocessor]
        dimensions = [preprocessor.spatial_dims]
        channel_order = preprocessor.channel_order(init.info)
        consumer = "the model of --init" if config.init else consumer
    discovered = discover(data, channel_names=channel_order)
    discovered = keep_dimensions(discovered, dimensions, consumer, target.uses_masks and not init)
    discovered = target.read(discovered)
    cases = with_unique_names(split_cases(discovered.cases, data, target.uses_masks))
    used, unlabelled = _used_cases(cases, config.data, target)
    unlabelled = unlabelled if config.may_use_unlabelled else []
    offered = {case.name for case in unlabelled}
    if any(map(target.is_in, cases)) and (
        left_out := sum(not target.is_in(case) and case.name not in offered for case in cases)
    ):
        where = " in the val and test splits" if config.may_use_unlabelled else ""
        note(f"Leaving out {counted(left_out, 'scan')} without {target.noun}{where}.")
    checked = check_cases(
        [case if target.uses_masks else replace(case, mask=None) for case in used]
    )
    problems = discovered.problems + checked.problems + patients_in_two_splits(discovered.cases)
    stop_at_errors(problems, NOTHING_TRAINED)
    if not any(map(target.is_in, cases)):
        raise UserError(target.missing)
    train, val = (
        [entry for entry in checked.cases if entry.case.split == split]
        for split in ("train", "val")
    )
    if not train:
        raise UserError(
            f"no scan with {target.noun} is in the train split. "
            "Give a table whose `split` column has some."
        )
    if config.data.fold and not val:
        raise UserError(
            f"fold {config.data.fold} has no patient with {target.noun} to validate on. "
            "Choose fewer folds."
        )
    if not val and any(case.split == "test" for case in cases):
        note(
            "No case is in val, so the run scores nothing. `medloom evaluate` scores test, "
            "and --fold 1/5 would validate on a fifth of train."
        )
    in_use = set(map(id, used))
    rows = [
        {
            "case": case.name,
            "image": ";".join(map(str, case.images)),
            "mask": str(case.mask or ""),
            "patient": case.patient,
            "split": str(case.split) if id(case) in in_use or case.split == "test" else "unused",
        }
        for case in cases
    ]
    preprocessor = by_dimensions[train[0].case.dimensions]
    labels, classes = target.labels(train, cases), Classes.of([entry.case for entry in train])
    val = with_groups(val)
    return TrainingCases(
        target, preprocessor, statements, train, val, labels, classes, rows, unlabelled
    )


def _used_cases(
    cases: Sequence[Case], settings: DataSettings, target: Target
) -> tuple[list[Case], list[Case]]:
    """Returns the labelled cases of `train` and `val`, and the unlabelled ones of `train`."""
    usable = [case for case in cases if target.is_in(case)]
    train = [case for case in usable if case.split == "train"]
    if settings.labelled_patients and train:
        train = number_of_patients(train, settings.labelled_patients, settings.share_seed)
    labelled = {case.name for case in train}
    unlabelled = [
        replace(case, mask=None)
        for case in cases
        if case.split == "train" and case.name not in labelled
    ]
    if settings.train_share < 1:
        train = fraction_of_patients(train, settings.train_share, settings.share_seed)
    if settings.train_cases:
        if settings.train_cases > len(train) > 0:
            raise UserError(
                f"data.train_cases is {settings.train_cases}, but there are only {len(train)}. "
                "Lower it."
            )
        train = subsample_cases(train, settings.train_cases)
    return train + [case for case in usable if case.split == "val"], unlabelled


def fit_preprocessor(
    config: RunConfig, cases: TrainingCases, init: ModelFolder | None
) -> tuple[RunConfig, TrainingCases]:
    """Resolves the preprocessing settings from the training cases."""
    train, val = cases.preprocessor.harmonise(cases.train, cases.val, init.info if init else None)
    training, dimensions = registry.method(config.method).training, cases.preprocessor.spatial_dims
    config = config.changed(training.plan_preprocessing(config, dimensions))
    fitted = config.tree() | cases.preprocessor.fit(config.tree(), train)
    return check(type(config), fitted), replace(cases, train=train, val=val)


def build_training(
    config: RunConfig, cases: TrainingCases, init: ModelFolder | None
) -> Training[Any, Any]:
    """Preprocesses the cases into the cache, and lets the method resolve its other settings."""
    preprocessor = cases.preprocessor
    train = preprocessor.cache(config.tree(), cases.train, augmented=True)
    val = preprocessor.cache(config.tree(), cases.val, augmented=False)
    data = TrainingData(
        train, val, preprocessor, cases.labels, cases.classes, cases.statements, cases.unlabelled
    )
    return registry.method(config.method).training(config, data, init)
