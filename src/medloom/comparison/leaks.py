"""Warns if the compared models, or their trials, learn from the cases that rank them."""

from collections.abc import Sequence
from functools import partial

from medloom.comparison.trials import Trials
from medloom.data.checks import check_cases
from medloom.data.leaks import LeakCheck, warn_of_leaks
from medloom.data.records import record_of
from medloom.io.model_folder import ModelFolder
from medloom.io.records import PrivateRecord, user_key
from medloom.tasks.leaks import find_leaks, warn_if_unfinished
from medloom.tasks.selection import SplitData


def warn_of_compared_leaks(
    models: Sequence[ModelFolder], trials: Trials, data: SplitData, with_unlabelled: bool
) -> None:
    cases, train = trials.scored, trials.labelled.train
    if with_unlabelled:
        train = [*train, *check_cases(trials.labelled.unlabelled).cases]
    has_local_ids = cases[0].case.has_local_id
    private = PrivateRecord(user_key(create=False))
    record = record_of(train, private)
    in_train = LeakCheck.of(cases, train, private, has_local_ids).leaks(record)
    warn_of_leaks(cases, in_train, "the train split holds")
    leaks = find_leaks(models, cases, partial(data.read_others, [data.split]), has_local_ids)
    for index, model in enumerate(models):
        # A model's name is a path, which a warning about scores must not hold.
        subject = f"model {index + 1} of {len(models)}" if models[1:] else "the model"
        of_model = [max(leak.own[index], leak.inherited[index]) for leak in leaks]
        warn_of_leaks(cases, of_model, f"{subject} was trained on")
        warn_if_unfinished(model, subject)
