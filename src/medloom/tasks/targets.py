"""What a case needs in order to be trained on or scored, and which cases a command scores."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from medloom.core.console import note, warn
from medloom.core.errors import UserError, counted, did_you_mean, listing
from medloom.data.cases import Case, Discovered, with_unique_names
from medloom.data.checks import CheckedCase, check_cases, stop_at_errors
from medloom.data.discover import discover, keep_dimensions
from medloom.data.labels import Classes, Labels
from medloom.data.preprocessing.registry import discover_for
from medloom.data.settings import DataSettings
from medloom.data.splits import SPLITS, assign_splits, patients_in_two_splits, split_name
from medloom.data.terms import Statement
from medloom.data.training_data import TrainingData
from medloom.io.files import pretty_path
from medloom.io.model_folder import ModelInfo

NOTHING_SCORED = "Nothing was scored. `medloom inspect DATA` checks the data again."


class Target:
    """The ground truth of a task. This base class needs none, as in self-supervised learning."""

    noun = "an image"
    """What a usable case has, such as "a mask"."""
    missing = "there is no scan."
    """The message for data in which no case has it."""
    uses_masks = False

    def is_in(self, case: Case) -> bool:
        return True

    def for_scoring(self) -> "Target":
        """Returns the target of `evaluate`, where that differs from the training target."""
        return self

    def split_sources(self, data: DataSettings) -> tuple[Sequence[Statement], DataSettings]:
        """Returns what the sources say about terms, and the settings of the remaining sources."""
        return (), data

    def read(self, discovered: Discovered) -> Discovered:
        """Completes the cases with targets that lie in separate files."""
        return discovered

    def labels(self, train: Sequence[CheckedCase], all_cases: Sequence[Case]) -> Labels:
        """Returns the labels that a model will have, or refuses data with nothing to learn."""
        return {}

    def identity(
        self, train: Sequence[CheckedCase], labels: Labels, classes: Classes
    ) -> list[object]:
        """Returns what a run's data digest covers beyond the scans and their masks."""
        return []

    def summary(self, data: TrainingData[Any], info: ModelInfo) -> dict[str, str]:
        """Returns the lines that `train` prints."""
        return {}


class NothingUnseen(UserError):
    """The model was trained on every scan that could be scored."""


def select_scored_cases(
    settings: DataSettings,
    split: str | None,
    target: Target,
    model: ModelInfo | None,
    cross_validation_scans: Collection[str] = (),
    held_out: bool = False,
) -> tuple[str, list[CheckedCase]]:
    """Returns the name of the chosen split, and its cases.

    With the scan digests of a cross-validation, `val` is what its folds held out. With `held_out`,
    data without splits is divided as training divides it.
    """
    target = target.for_scoring()
    if model:
        discovered = discover_for(settings, model, "the model", target.uses_masks)
    else:
        order = [3, 2] if target.uses_masks else [2, 3]
        discovered = keep_dimensions(discover(settings), order, "the model", target.uses_masks)
    discovered = target.read(discovered)
    all_cases = assign_splits(discovered.cases)
    # They are named as `predict` names them when it is given all the data.
    labelled = [
        case if target.uses_masks else replace(case, mask=None)
        for case in with_unique_names(all_cases)
        if target.is_in(case)
    ]
    if not labelled:
        stop_at_errors(discovered.problems, NOTHING_SCORED)
        raise UserError(target.missing)
    has_splits = held_out or any(case.split for case in discovered.cases)
    name = _choose_split(split, labelled, target, has_splits)
    if held_out and name == "unseen":
        raise UserError(
            f"no scan with {target.noun} is in val or test, so there is nothing to score. "
            "Put some in val, with a `split` column; without splits, five patients are needed."
        )
    is_pooled = False
    if cross_validation_scans and name in ("val", "unseen") and not settings.fold:
        checked = check_cases([case for case in labelled if case.split != "test"])
        is_pooled = any(entry.stats.digest in cross_validation_scans for entry in checked.cases)
    if not is_pooled:
        checked = check_cases([case for case in labelled if name in ("all", "unseen", case.split)])
    stop_at_errors(
        [*discovered.problems, *checked.problems, *patients_in_two_splits(all_cases)],
        NOTHING_SCORED,
    )
    cases = checked.cases
    if name == "unseen" and model is None:
        name = "all"
    elif (name == "unseen" or is_pooled) and model is not None:
        trained_on = set(model.trained_on)
        if not (cases := [entry for entry in cases if entry.stats.digest not in trained_on]):
            raise NothingUnseen(
                "the model was trained on every one of these scans. Give it others, "
                "or pass --split all to see how well it fits them."
            )
    descriptions = {
        "all": f"all with {target.noun}",
        "unseen": f"all that the model was not trained on, of {len(checked.cases):,}",
    }
    if is_pooled:
        name, descriptions["val"] = "val", "those that --fold held out"
    note(f"Scoring {counted(len(cases), 'case')}: {descriptions.get(name, f'the {name} split')}.")
    sources = {id(case.source): case.source for case in labelled}.values()
    if unused := sorted({s.name for s in sources} - {entry.case.source.name for entry in cases}):
        note(f"None of them is from {', '.join(unused)}. --split chooses others.")
    if model:
        warn_of_seen(cases, model.trained_on, "the model")
        warn_of_seen(cases, [*{*model.init_trained_on} - {*model.trained_on}], "the model's --init")
    return name, cases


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


def warn_of_seen(cases: Sequence[CheckedCase], digests: Sequence[str], who: str) -> None:
    known = set(digests)
    if seen := [pretty_path(case.case.images[0]) for case in cases if case.stats.digest in known]:
        warn(
            f"{who} was trained on {len(seen)} of these {len(cases)} scans, "
            f"which inflates the metrics\n{listing(seen)}"
        )
