"""Chooses the cases that a command scores, and warns of every leak into them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

from medloom.core.console import note, warn_about_scores
from medloom.core.errors import UserError, counted, did_you_mean, listing
from medloom.data.cases import Case, Problem, with_unique_names
from medloom.data.checks import CheckedCase, check_cases, stop_at_errors
from medloom.data.discover import discover, keep_dimensions
from medloom.data.leaks import Leak, LeakCheck, warn_of_leaks
from medloom.data.patients import split_cases, with_groups
from medloom.data.preprocessing.registry import discover_for
from medloom.data.settings import DataSettings
from medloom.data.splits import (
    IF_IDS_COINCIDE,
    SPLITS,
    assign_splits,
    patients_in_two_splits,
    split_name,
)
from medloom.inference.model import Ensemble
from medloom.io.files import pretty_path
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.io.records import CaseRecord, PrivateRecord, SourceRecord
from medloom.tasks.leaks import (
    INIT_TRAINED,
    TRAINED,
    CaseLeaks,
    find_leaks,
    fitted_on_message,
    warn_if_unfinished,
)
from medloom.tasks.targets import Target

NOTHING_SCORED = "Nothing was scored. `medloom inspect DATA` checks the data again."


class NothingUnseen(UserError):
    """The model was trained on every scan that could be scored."""


@dataclass(frozen=True)
class SplitData:
    """The cases of the data, each with the split that training would give it."""

    target: Target
    cases: Sequence[Case]
    split: str
    """The split to score, or `all`. It is `unseen` if the data has none to score."""
    problems: Sequence[Problem]
    has_splits: bool

    @classmethod
    def of(
        cls,
        settings: DataSettings,
        split: str | None,
        target: Target,
        model: ModelInfo | None,
        held_out: bool = False,
    ) -> "SplitData":
        """With `held_out`, data without splits is divided as training divides it."""
        target = target.for_scoring()
        if model:
            discovered = discover_for(settings, model, "the model", target.uses_masks)
        else:
            order = [3, 2] if target.uses_masks else [2, 3]
            discovered = keep_dimensions(discover(settings), order, "the model", target.uses_masks)
        discovered = target.read(discovered)
        found = discovered.cases
        if not any(map(target.is_in, found)):
            stop_at_errors(discovered.problems, NOTHING_SCORED)
            raise UserError(target.missing)
        has_splits = held_out or any(case.split for case in found)
        problems = discovered.problems + patients_in_two_splits(found)
        # Splitting may read every scan, even those without ground truth, so it must be needed.
        if split.lower() != "all" if split else has_splits:
            found = split_cases(found, settings, target.uses_masks)
        # They are named as `predict` names them when it is given all the data.
        cases = [
            case if target.uses_masks else replace(case, mask=None)
            for case in with_unique_names(assign_splits(found))
        ]
        name = _choose_split(split, [*filter(target.is_in, cases)], target, has_splits)
        if held_out and name == "unseen":
            raise UserError(
                f"no scan with {target.noun} is in val or test, so there is nothing to score. "
                "Put some in val, with a `split` column; without splits, five patients are needed."
            )
        return cls(target, cases, name, problems, has_splits)

    def in_splits(self, *splits: str) -> list[Case]:
        """Returns their cases that have ground truth."""
        is_all = not {*splits} <= {*SPLITS}
        return [c for c in self.cases if self.target.is_in(c) and (is_all or c.split in splits)]

    def check(self, *splits: str) -> list[CheckedCase]:
        checked = check_cases(self.in_splits(*splits))
        stop_at_errors([*self.problems, *checked.problems], NOTHING_SCORED)
        return with_groups(checked.cases)

    def read_others(self, splits: Sequence[str], of_all_patients: bool) -> list[CheckedCase]:
        """Returns the readable cases that `check` leaves out, at least those of its patients."""
        scored = {id(case): case.identity for case in self.in_splits(*splits)}
        patients, others = {*scored.values()}, (c for c in self.cases if id(c) not in scored)
        return check_cases([c for c in others if of_all_patients or c.identity in patients]).cases

    def announce(self, cases: Sequence[CheckedCase], description: str | None = None) -> None:
        whole = (
            f"the {self.split} split" if self.split in SPLITS else f"all with {self.target.noun}"
        )
        note(f"Scoring {counted(len(cases), 'case')}: {description or whole}.")
        sources = {id(case.source): case.source for case in self.in_splits("all")}.values()
        if unused := sorted({s.name for s in sources} - {c.case.source.name for c in cases}):
            note(f"None of them is from {', '.join(unused)}. --split chooses others.")


@dataclass(frozen=True)
class Selection:
    split: str
    checked: Sequence[CheckedCase]
    all_cases: Sequence[Case]
    """The cases of every split."""

    @property
    def cases(self) -> list[Case]:
        return [entry.case for entry in self.checked]


Source = Ensemble[Any] | Sequence[ModelFolder]
"""The models to score or, for a folder of predictions, those that are known to have made them."""


def select_scored_cases(
    settings: DataSettings, split: str | None, target: Target, models: Source
) -> Selection:
    """For a cross-validation, `val` is what its folds held out.

    Each case is then assigned to the folds that have not learnt from it.
    """
    if not isinstance(models, Ensemble):
        of_run = _with_model_splits(settings, models[0].info) if models else settings
        data = SplitData.of(of_run, split, target, None)
        data.announce(cases := data.check(data.split))
        _warn(models, data, cases, _leaks(models, settings, data, [data.split], cases))
        return Selection("all" if data.split == "unseen" else data.split, cases, data.cases)
    data = SplitData.of(_with_model_splits(settings, models.info), split, target, models.info)
    is_pooled = not settings.fold and _holds_folds(data, models)
    splits = ("train", "val") if is_pooled else (data.split,)
    name, cases, description = data.split, data.check(*splits), None
    leaks = _leaks(models, settings, data, splits, cases)
    if name == "unseen" or is_pooled:
        name, kept = _leave_out_learnt(name, cases, [max(leak.own) for leak in leaks])
        description = f"all that the model was not trained on, of {len(cases):,}"
        cases, leaks = [*compress(cases, kept)], [*compress(leaks, kept)]
    if is_pooled:
        name, description = "val", "those that --fold held out"
    data.announce(cases, description)
    _warn(models, data, cases, leaks)
    return Selection(name, cases, data.cases)


def select_same_cases(
    settings: DataSettings, selection: Selection, target: Target, models: Source
) -> Selection:
    """Returns the cases of `selection` as a second model takes them, such as in its channels."""

    def key(case: Case) -> object:
        return frozenset(case.scan_key), case.mask, case.source.key

    data = SplitData.of(
        settings, "all", target, models.info if isinstance(models, Ensemble) else None
    )
    by_key = {key(case): case for case in data.cases}
    if lacking := [pretty_path(case.place) for case in selection.cases if key(case) not in by_key]:
        raise UserError(f"--against cannot take these scans\n{listing(lacking)}\nGive another.")
    checked = check_cases(
        [replace(by_key[key(c)], name=c.name, group=c.patient_key) for c in selection.cases]
    )
    stop_at_errors([p for p in checked.problems if p.severity == "error"], NOTHING_SCORED)
    scored = {*map(key, selection.cases)}
    others = replace(data, cases=[case for case in data.cases if key(case) not in scored])
    if isinstance(models, Ensemble) or models:
        _warn(models, data, checked.cases, _leaks(models, settings, others, (), checked.cases))
    return replace(selection, checked=checked.cases)


def _leaks(
    models: Source,
    settings: DataSettings,
    data: SplitData,
    splits: Sequence[str],
    cases: Sequence[CheckedCase],
) -> list[CaseLeaks]:
    """`cases` are those of `splits`. Folds are assigned the cases that they held out."""
    if not (folders := models.folders if isinstance(models, Ensemble) else models):
        return []
    has_local_ids = settings.patient_ids == "per-source"
    leaks = find_leaks(folders, cases, partial(data.read_others, splits), has_local_ids)
    if isinstance(models, Ensemble) and models.is_cross_validation and len(folders) > 1:
        return _assign_to_folds(models, cases, leaks)
    return leaks


def _warn(
    models: Source, data: SplitData, cases: Sequence[CheckedCase], leaks: Sequence[CaseLeaks]
) -> None:
    if not (folders := models.folders if isinstance(models, Ensemble) else models):
        return _warn_of_train_split(data, cases)
    warn_of_leaks(cases, [max(leak.own) for leak in leaks], TRAINED)
    warn_of_leaks(cases, [leak.beyond_own for leak in leaks], INIT_TRAINED)
    for folder in folders:
        warn_if_unfinished(folder, "a model of the ensemble" if folders[1:] else "the model")
    fitted = [c for c, leak in zip(cases, leaks, strict=True) if max(leak.fitted) > Leak.UNKNOWN]
    if isinstance(models, Ensemble):  # its task then also gives cross-fitted scores
        models.fitted_on.update(entry.case.scan_key for entry in fitted)
    elif fitted:
        warn_about_scores(fitted_on_message(len(fitted), len(cases)))


def _warn_of_train_split(data: SplitData, cases: Sequence[CheckedCase]) -> None:
    """What made the predictions is not known, but it has presumably learnt from `train`."""
    if data.split in ("val", "test") or data.has_splits:
        train = [case for case in data.cases if case.split == "train"]
        in_train, private = {case.identity for case in train}, PrivateRecord(b"")
        # Reading every training volume would take far longer than the scoring.
        images = check_cases([replace(c, mask=None) for c in train if c.dimensions == 2]).cases
        scans = tuple(entry.stats.digest for entry in images)
        record = CaseRecord(sources=(SourceRecord(scans=scans, patients=()),))
        copies = LeakCheck.of(cases, images, private, has_local_ids=False).leaks(record)
        leaks = [
            Leak.SCAN
            if case.split == "train"
            else max(copy, Leak.PATIENT if case.identity in in_train else Leak.NONE)
            for case, copy in zip((entry.case for entry in cases), copies, strict=True)
        ]
        warn_of_leaks(cases, leaks, "the train split holds")


def _with_model_splits(settings: DataSettings, model: ModelInfo) -> DataSettings:
    """Splits the data as the model's run did, unless the user says otherwise."""
    has_local_ids = any(source.has_local_ids for source in model.training_record.sources)
    patient_ids = "per-source" if has_local_ids else "shared"
    of_run = {"split_version": model.split_version, "patient_ids": patient_ids}
    return settings.model_copy(
        update={key: of_run[key] for key in of_run.keys() - settings.model_fields_set}
    )


def _holds_folds(data: SplitData, models: Ensemble[Any]) -> bool:
    """Returns whether the models are folds of this data, and what they held out is wanted."""
    if not (models.is_cross_validation and data.split in ("val", "unseen")):
        return False
    trained_on = {scan for member in models.members for scan in member.info.trained_on}
    checked = check_cases(data.in_splits("train", "val"))
    return any(entry.stats.digest in trained_on for entry in checked.cases)


def _assign_to_folds(
    models: Ensemble[Any], cases: Sequence[CheckedCase], leaks: Sequence[CaseLeaks]
) -> list[CaseLeaks]:
    """Gives each case to the folds that learnt the least from it, and returns their leaks."""
    chosen = [[own <= max(min(leak.own), Leak.UNKNOWN) for own in leak.own] for leak in leaks]
    for entry, members in zip(cases, chosen, strict=True):
        models.hold_out(entry.case, members)
    if not all(map(all, chosen)):
        note("Each case is scored by the fold that held it out, and the scores are pooled.")
    return [*map(CaseLeaks.of, leaks, chosen)]


def _leave_out_learnt(
    split: str, cases: Sequence[CheckedCase], leaks: Sequence[Leak]
) -> tuple[str, list[bool]]:
    """Returns a name for the cases to score, and whether each case is one of them."""
    is_new, is_unseen = ([leak < limit for leak in leaks] for limit in (Leak.SCAN, Leak.PATIENT))
    if not any(is_new):
        raise NothingUnseen(
            "the model was trained on every one of these scans. Give it others, "
            "or pass --split all to see how well it fits them."
        )
    if split != "unseen":
        return split, is_new
    if not any(is_unseen):
        return "new", is_new  # a score with a warning says more than none
    if related := [
        c for c, leak in zip(cases, leaks, strict=True) if Leak.UNKNOWN < leak < Leak.SCAN
    ]:
        warn_about_scores(
            f"leaving out {counted(len(related), 'new scan')}, since {TRAINED} the same patient "
            f"or a near-duplicate. --split all scores every scan. {IF_IDS_COINCIDE}",
            [pretty_path(entry.case.place) for entry in related],
        )
    return split, is_unseen


def _choose_split(
    requested: str | None, cases: Sequence[Case], target: Target, has_splits: bool
) -> str:
    present = [split for split in SPLITS if any(case.split == split for case in cases)]
    if requested is None:
        return next((name for name in ("test", "val") if has_splits and name in present), "unseen")
    name = split_name(requested) or requested.lower()
    if name not in (valid := [*present, "all"]):
        hint = did_you_mean(requested, valid)
        raise UserError(f"no case with {target.noun} is in the split {requested}. {hint}")
    return name
