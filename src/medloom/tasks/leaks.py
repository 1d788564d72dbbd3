"""What the scored models have learnt from, and the warnings that their scores then carry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress

from medloom.core import ranks
from medloom.core.console import note, warn_about_scores
from medloom.data.checks import CheckedCase
from medloom.data.leaks import Leak, LeakCheck, needs_other_cases
from medloom.data.records import Learnt, learnt_by
from medloom.io.model_folder import ModelFolder
from medloom.io.records import PrivateRecord, user_key
from medloom.io.run_folder import RunFolder

TRAINED, INIT_TRAINED = "the model was trained on", "the model's --init was trained on"


@dataclass(frozen=True)
class CaseLeaks:
    """What each of several models, and the `--init` of each, has learnt from one case."""

    own: tuple[Leak, ...]
    inherited: tuple[Leak, ...]
    fitted: tuple[Leak, ...]
    """What its postprocessing was fitted on."""

    def of(self, models: Sequence[bool]) -> "CaseLeaks":
        kinds = self.own, self.inherited, self.fitted
        return CaseLeaks(*((*compress(leaks, models),) for leaks in kinds))

    @property
    def beyond_own(self) -> Leak:
        """The leak through `--init`, unless the model's own training has as direct a one."""
        return max(self.inherited) if max(self.inherited) > max(self.own) else Leak.NONE


def find_leaks(
    models: Sequence[ModelFolder],
    cases: Sequence[CheckedCase],
    read_others: Callable[[bool], Sequence[CheckedCase]],
    has_local_ids: bool,
) -> list[CaseLeaks]:
    """Every process must call it.

    `read_others` checks the other scans of these cases' patients or, given True, of all patients.
    """

    def read_records() -> tuple[list[Learnt], PrivateRecord]:
        private = PrivateRecord(user_key(create=False))
        return [learnt_by(model, private) for model in models], private

    # The nodes of a cluster may have different home folders, and so different keys.
    learnt, private = ranks.on_first(read_records)
    records = [entry.own | entry.inherited for entry in learnt]
    needs_all = any(needs_other_cases(record, private, has_local_ids) for record in records)
    check = LeakCheck.of(cases, read_others(needs_all), private, has_local_ids)
    for gap in dict.fromkeys(gap for record in records for gap in check.gaps(record)):
        note(gap)
    own = zip(*(check.leaks(entry.own) for entry in learnt), strict=True)
    inherited = zip(*(check.leaks(entry.inherited) for entry in learnt), strict=True)
    fitted = zip(*(check.leaks(model.info.fitting_record) for model in models), strict=True)
    return [*map(CaseLeaks, own, inherited, fitted)]


def fitted_on_message(fitted: int, scored: int) -> str:
    return (
        f"the model's postprocessing was fitted on {fitted:,} of these {scored:,} cases, which "
        "flatters the metrics that depend on it."
    )


def warn_if_unfinished(model: ModelFolder, subject: str = "the model") -> None:
    steps, planned = model.info.steps, model.info.planned_steps
    run = RunFolder.around(model.path)
    if run and run.model != model.path:
        return  # a snapshot is meant to be from the middle of its run
    if planned is None and run:
        planned = run.planned_steps()
    if planned and steps < planned:
        warn_about_scores(
            f"{subject} is from step {steps:,} of {planned:,}: its run stopped early or is still "
            "going. Run its `medloom train` command again to finish it."
        )
