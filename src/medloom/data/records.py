"""Records the cases that a model is trained on, and reads those records for leak checks."""

import csv
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from medloom.core.errors import UserError
from medloom.data.checks import CheckedCase
from medloom.data.patients import id_in_name, normalised_id
from medloom.data.signatures import SIGNATURE_REVISION
from medloom.io.files import absolute, read_text
from medloom.io.model_folder import ModelFolder
from medloom.io.records import CaseRecord, PrivateRecord
from medloom.io.run_folder import RunFolder
from medloom.io.tables import unquoted


def record_of(cases: Sequence[CheckedCase], private: PrivateRecord) -> CaseRecord:
    """Returns what a model folder may keep of the cases, and adds the rest to `private`."""
    by_source = defaultdict(list)
    for entry in cases:
        by_source[entry.case.source.key].append(entry)
        private.signatures[entry.stats.digest] = entry.stats.signature
    sources = []
    for key, entries in by_source.items():
        scans = [entry.stats.digest for entry in entries]
        patient_ids = [entry.case.patient_id for entry in entries if entry.case.patient_id]
        sources.append(private.record_source(scans, patient_ids, entries[0].case.has_local_id))
        private.add_path(source_name(key), min(scans))
    return CaseRecord(sources=tuple(sources))


def source_name(key: tuple[Path, str | None]) -> str:
    return ":".join(str(part) for part in key if part)


def keep_in_run(
    run: RunFolder, private: PrivateRecord, own: CaseRecord, inherited: CaseRecord
) -> None:
    """Saves all the keys. The signatures of `inherited` stay in the runs that they came from."""
    private.write_keys(run.keys, own | inherited)
    private.write_signatures(run.signatures(SIGNATURE_REVISION), own.scans)


@dataclass(frozen=True)
class Learnt:
    """The cases that a model was trained on, and those of the models that it started from."""

    own: CaseRecord
    inherited: CaseRecord


def learnt_by(model: ModelFolder, private: PrivateRecord, later: Collection[Path] = ()) -> Learnt:
    """Adds to `private` what the model's run keeps, and the runs of its `--init`, if they exist.

    `later` holds the models visited so far, because a replaced folder can make the chain a cycle.
    """
    own, inherited = model.info.training_record, model.info.init_record
    if not (run := RunFolder.around(model.path)) or model.path in later:
        return Learnt(own, inherited)
    private.read_keys(run.keys)
    private.read_signatures(run.signatures(SIGNATURE_REVISION))
    with suppress(UserError):
        if _lacks_patients(own):
            own = CaseRecord(sources=(private.record_source(own.scans, _training_ids(run)),))
    with suppress(UserError):
        if inherited.sources and (init := (run.saved_settings() or {}).get("init")):
            # An absolute path replaces the run's.
            earlier = ModelFolder.open(absolute(run.path / init))
            chain = learnt_by(earlier, private, [*later, model.path])
            whole = chain.own | chain.inherited
            if _lacks_patients(inherited) and whole.scans == inherited.scans:
                inherited = whole
    return Learnt(own, inherited)


def _lacks_patients(record: CaseRecord) -> bool:
    return any(source.patients is None for source in record.sources)


def _training_ids(run: RunFolder) -> set[str]:
    """`splits.csv` does not say which patients were declared, so every one counts as an id."""
    rows = csv.DictReader(read_text(run.splits).splitlines(keepends=True), restval="")
    names = {unquoted(row.get("patient", "")) for row in rows if row.get("split") == "train"}
    return {normalised_id(text) for name in names for text in (name, id_in_name(name)) if text}
