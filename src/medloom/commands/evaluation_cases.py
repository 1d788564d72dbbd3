"""Which cases `evaluate` scores."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from medloom.commands.truth import NO_TRUTH, WITH_TRUTH, has_truth
from medloom.core.console import note, warn
from medloom.core.errors import UserError, counted, did_you_mean, listing
from medloom.data.cases import Case, with_unique_names
from medloom.data.checks import CheckedCase, check_cases, stop_at_errors
from medloom.data.discover import as_trained, discover, keep_dimensions
from medloom.data.settings import DataSettings
from medloom.data.splits import SPLITS, assign_splits, patients_in_two_splits, split_name
from medloom.data.text import with_reports_read
from medloom.io.files import pretty_path
from medloom.io.model_folder import ModelInfo, Task

NOTHING_DONE = "Nothing was scored. `medloom inspect DATA` checks the data again."
SCORABLE = WITH_TRUTH | {"reports": " with a label or a report"}


class NothingUnseen(UserError):
    pass


def select_cases(
    settings: DataSettings,
    split: str | None,
    task: Task,
    model: ModelInfo | None,
    held_out: bool = False,
    folded: Collection[str] = (),
) -> tuple[str, list[CheckedCase]]:
    """The name of the choice, and its cases. `held_out` takes what training holds out.

    `folded` has the digests of a cross-validation's scans. Its `val` is what the folds held out.
    """
    found = (
        discover(as_trained(settings, model), model.channels, model.channel_order)
        if model
        else discover(settings)
    )
    dimensions = [model.dimensions] if model else [3, 2] if task == "masks" else [2, 3]
    found = keep_dimensions(found, dimensions, "the model", task == "masks")
    found = with_reports_read(found) if task == "reports" else found
    everything = assign_splits(found.cases)
    # Named as `predict` names them when it is given all the data.
    named = with_unique_names(everything)
    labelled = [
        case if task == "masks" else replace(case, mask=None)
        for case in named
        if has_truth(case, task) or (task == "reports" and has_truth(case, "labels"))
    ]
    if not labelled:
        stop_at_errors(found.problems, NOTHING_DONE)
        raise UserError(
            NO_TRUTH[task] + (f"\nAnd {NO_TRUTH['labels']}" if task == "reports" else "")
        )
    name = _choose_split(split, labelled, task, held_out or any(case.split for case in found.cases))
    if held_out and name == "unseen":
        raise UserError(
            f"no scan{SCORABLE[task]} is in val or test, so there is nothing to score. "
            "Put some in val, with a `split` column; without splits, five patients are needed."
        )
    is_pooled = False
    if folded and name in ("val", "unseen") and not settings.fold:
        checked = check_cases([case for case in labelled if case.split != "test"])
        is_pooled = any(own.stats.digest in folded for own in checked.cases)
    if not is_pooled:
        checked = check_cases([case for case in labelled if name in ("all", "unseen", case.split)])
    stop_at_errors(
        [*found.problems, *checked.problems, *patients_in_two_splits(everything)], NOTHING_DONE
    )

    cases = checked.cases
    if name == "unseen" and model is None:
        name = "all"
    elif (name == "unseen" or is_pooled) and model is not None:
        trained_on = set(model.trained_on)
        cases = [case for case in cases if case.stats.digest not in trained_on]
        if not cases:
            raise NothingUnseen(
                "the model was trained on every one of these scans. Give it others, "
                "or pass --split all to see how well it fits them."
            )
    unseen = f"all that the model was not trained on, of {len(checked.cases):,}"
    which = {"all": f"all{SCORABLE[task]}", "unseen": unseen}
    if is_pooled:
        name, which["val"] = "val", "those that --fold held out"
    note(f"Scoring {counted(len(cases), 'case')}: {which.get(name, f'the {name} split')}.")
    taken = {own.case.source.name for own in cases}
    if left := sorted(
        {source.name for source in {id(own.source): own.source for own in labelled}.values()}
        - taken
    ):
        note(f"None of them is from {', '.join(left)}. --split chooses others.")
    if model:
        warn_of_seen(cases, model.trained_on, "the model")
        warn_of_seen(cases, [*{*model.init_trained_on} - {*model.trained_on}], "the model's --init")
    return name, cases


def _choose_split(asked: str | None, cases: Sequence[Case], task: Task, has_splits: bool) -> str:
    present = [split for split in SPLITS if any(case.split == split for case in cases)]
    if asked is None:
        return next(
            (split for split in ("test", "val") if has_splits and split in present), "unseen"
        )
    name = split_name(asked) or asked.lower()
    if name not in (valid := [*present, "all"]):
        raise UserError(
            f"no case{SCORABLE[task]} is in the split {asked}. {did_you_mean(asked, valid)}"
        )
    return name


def warn_of_seen(cases: Sequence[CheckedCase], digests: Sequence[str], who: str) -> None:
    known = set(digests)
    if seen := [pretty_path(case.case.images[0]) for case in cases if case.stats.digest in known]:
        warn(
            f"{who} was trained on {len(seen)} of these {len(cases)} scans, "
            f"which flatters the scores\n{listing(seen)}"
        )
