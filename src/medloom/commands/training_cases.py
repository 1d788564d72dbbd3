"""Which cases a run trains and validates on, all checked before the long work."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from medloom.commands.training_labels import (
    check_classes,
    mask_labels,
    names_to_keep,
    warn_of_overlaps,
)
from medloom.commands.truth import NO_TERMS, NO_TRUTH, WITH_TRUTH, has_truth
from medloom.core.console import note
from medloom.core.errors import UserError, counted
from medloom.core.seeds import stable_hash
from medloom.data.cases import Case, with_unique_names
from medloom.data.checks import CheckedCase, check_cases, stop_at_errors
from medloom.data.classes import Classes
from medloom.data.discover import discover, keep_dimensions
from medloom.data.labels import Labels
from medloom.data.layouts.terms import take_terms
from medloom.data.settings import DataSettings
from medloom.data.splits import (
    assign_splits,
    first_cases,
    fraction_of_patients,
    patients_in_two_splits,
)
from medloom.data.terms import Statement
from medloom.data.text import with_reports_read
from medloom.io.files import pretty_path
from medloom.io.model_folder import ModelInfo, Task
from medloom.methods import registry
from medloom.methods.settings import RunConfig
from medloom.tasks.intervals import numbered

NOTHING_DONE = "Nothing was trained. `medloom inspect DATA` checks the data again."


@dataclass(frozen=True)
class TrainingCases:
    task: Task
    train: Sequence[CheckedCase]
    val: Sequence[CheckedCase]
    labels: Labels
    classes: Classes
    split_rows: Sequence[dict[str, str]]
    """The lines of `splits.csv`."""
    statements: Sequence[Statement] = ()
    reads_terms: bool = False

    def digest(self) -> str:
        """Changes with anything in the data that would change the weights."""
        cases: list[object] = [
            (
                case.stats.digest,
                case.stats.mask_digest,
                case.stats.spacing_mm,
                case.stats.modalities,
                case.labels,
            )
            for case in self.train
        ]
        if self.reads_terms:
            sets = numbered([own.case.source.key for own in self.train])
            cases += [
                sets,
                [own.stats.overlaps for own in self.train],
                *map(repr, self.statements),
            ]
        if self.task == "reports":
            cases += [own.case.report for own in self.train]
        if self.task in ("labels", "reports"):
            cases += [self.labels, self.classes.truth([own.case for own in self.train]).tolist()]
        return hashlib.sha256(json.dumps(cases).encode()).hexdigest()

    def digests_by_name(self) -> dict[str, str]:
        """To say which cases differ, once `digest` does."""

        def digest(own: CheckedCase) -> str:
            facts, case = own.stats, own.case
            parts = (
                facts.digest,
                facts.mask_digest,
                facts.spacing_mm,
                case.class_labels,
                case.report,
            )
            return f"{stable_hash(repr(parts)):016x}"

        return {own.case.name: digest(own) for own in self.train}


def select_cases(config: RunConfig, init: ModelInfo | None) -> TrainingCases:
    """The run keeps the kind of data of `init`, and its order of channels."""
    kind = registry.training_class(config.method)
    statements, data = take_terms(config.data) if kind.task == "terms" else ([], config.data)
    if kind.task == "terms" and not statements:
        raise UserError(NO_TERMS)
    if statements and not data.sources:
        return TrainingCases(kind.task, [], [], {}, Classes.of([]), [], statements, True)
    found = discover(data, channel_names=init.channel_order if init else ())
    if init:
        found = keep_dimensions(
            found, [init.dimensions], "the model of --init" if config.init else config.recipe
        )
    else:
        found = keep_dimensions(found, kind.dimensions, config.recipe, kind.task == "masks")
    found = with_reports_read(found) if kind.task == "reports" else found
    cases = with_unique_names(assign_splits(found.cases))
    used = _used(cases, config.data, kind.task)
    has_masks = kind.task in ("masks", "terms")
    checked = check_cases([case if has_masks else replace(case, mask=None) for case in used])
    stop_at_errors(
        [*found.problems, *checked.problems, *patients_in_two_splits(cases)], NOTHING_DONE
    )
    if not any(has_truth(case, kind.task) for case in cases):
        raise UserError(NO_TRUTH[kind.task])
    train, val = (
        [case for case in checked.cases if case.case.split == split] for split in ("train", "val")
    )
    if not train:
        raise UserError(
            f"no scan{WITH_TRUTH[kind.task]} is in the train split. "
            "Give a table whose `split` column has some."
        )
    if config.data.fold and not val:
        raise UserError(
            f"fold {config.data.fold} has no patient{WITH_TRUTH[kind.task]} to validate on. "
            "Choose fewer folds."
        )
    if not val and any(case.split == "test" for case in cases):
        note(
            "No case is in val, so the run scores nothing. `medloom evaluate` scores test, "
            "and --fold 1/5 would validate on a fifth of train."
        )
    if train[0].case.dimensions == 3:
        _check_alike(train, val, each_channel_alone=kind.reads_terms)
    classes = Classes.of([case.case for case in train])
    labels = mask_labels(train) if has_masks else {}
    if not kind.reads_terms:
        warn_of_overlaps(train, labels, config.recipe)
    if kind.task == "labels":
        check_classes([case.case for case in train], cases)
        labels = dict(enumerate(classes.names))
    elif kind.task == "reports":
        labels = names_to_keep([case.case for case in train], classes)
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
    return TrainingCases(kind.task, train, val, labels, classes, rows, statements, kind.reads_terms)


def _used(cases: Sequence[Case], settings: DataSettings, task: Task) -> list[Case]:
    usable = [case for case in cases if has_truth(case, task)]
    if 0 < len(usable) < len(cases):
        lacking = WITH_TRUTH[task].replace("with", "without")
        note(f"Leaving out {counted(len(cases) - len(usable), 'scan')}{lacking}.")
    train = [case for case in usable if case.split == "train"]
    if settings.train_share < 1:
        train = fraction_of_patients(train, settings.train_share, settings.share_seed)
    if settings.train_cases:
        if settings.train_cases > len(train) > 0:
            raise UserError(
                f"data.train_cases is {settings.train_cases}, but there are only {len(train)}. "
                "Lower it."
            )
        train = first_cases(train, settings.train_cases)
    return train + [case for case in usable if case.split == "val"]


def _check_alike(
    train: Sequence[CheckedCase], val: Sequence[CheckedCase], each_channel_alone: bool
) -> None:
    first, seen = train[0], {case.stats.modalities for case in train}
    alone = {name for own in seen for name in own}
    for case in (*train, *val):
        path, modalities = pretty_path(case.case.images[0]), case.stats.modalities
        if each_channel_alone and alone.issuperset(modalities):
            continue
        if not each_channel_alone and len(modalities) != len(first.stats.modalities):
            raise UserError(
                f"{path} has {counted(len(modalities), 'channel')}, "
                f"but {pretty_path(first.case.images[0])} "
                f"has {len(first.stats.modalities)}. Give every case the same channels."
            )
        if modalities not in seen:
            raise UserError(
                f"{path} is for validation and is {'+'.join(modalities)}, "
                "which no training scan is. "
                "Correct its modality (--set data.modality=NAME), or move it to another split."
            )
    if guessed := Counter(
        case.stats.modalities[0] for case in train if case.stats.modalities != case.case.modalities
    ):
        counts = " and ".join(f"{count} {modality}" for modality, count in guessed.items())
        note(
            f"No modality is named; by their values, the scans are {counts}. "
            "--set data.modality=NAME overrules that."
        )
