"""Records the cases that a run learns from, and warns if its validation cases are among them."""

from collections.abc import Sequence
from dataclasses import dataclass

from medloom.core.settings import Tree
from medloom.data.checks import CheckedCase
from medloom.data.leaks import Leak, LeakCheck, warn_of_leaks
from medloom.data.records import Learnt, keep_in_run, learnt_by, record_of
from medloom.io.model_folder import ModelFolder
from medloom.io.records import CaseRecord, PrivateRecord, user_key
from medloom.io.run_folder import RunFolder
from medloom.tasks.leaks import INIT_TRAINED, TRAINED
from medloom.training.cases import TrainingCases


@dataclass(frozen=True)
class RunRecords:
    """Only the first process makes them, since other nodes may have other keys."""

    learnt: Learnt
    private: PrivateRecord

    @classmethod
    def of(cls, cases: TrainingCases, init: ModelFolder | None, run: RunFolder) -> "RunRecords":
        has_ids = any(entry.case.patient_id for entry in cases.learnt_from)
        key = user_key(create=has_ids or bool(init and init.info.trained_on))
        private, inherited = PrivateRecord(key), CaseRecord()
        private.read_keys(run.keys)  # a resumed run may have moved away from its --init's keys
        if init:
            earlier = learnt_by(init, private)
            inherited = earlier.own | earlier.inherited
        return cls(Learnt(record_of(cases.learnt_from, private), inherited), private)

    def warn_of_leaks(
        self, scored: Sequence[CheckedCase], noun: str, cases: TrainingCases, has_local_ids: bool
    ) -> None:
        if not scored:
            return
        check = LeakCheck.of(scored, cases.learnt_from, self.private, has_local_ids)
        direct = check.leaks(self.learnt.own)
        pairs = zip(check.leaks(self.learnt.inherited), direct, strict=True)
        inherited = [leak if leak > known else Leak.NONE for leak, known in pairs]
        warn_of_leaks(scored, direct, TRAINED, noun)
        warn_of_leaks(scored, inherited, INIT_TRAINED, noun)

    def model_fields(self) -> Tree:
        return {"training_record": self.learnt.own, "init_record": self.learnt.inherited}

    def keep_in(self, run: RunFolder) -> None:
        keep_in_run(run, self.private, self.learnt.own, self.learnt.inherited)

    def record_fitting(self, cases: Sequence[CheckedCase], run: RunFolder) -> CaseRecord:
        """Returns the record of the cases that postprocessing was fitted on."""
        record = record_of(cases, self.private)
        keep_in_run(run, self.private, self.learnt.own | record, self.learnt.inherited)
        return record
