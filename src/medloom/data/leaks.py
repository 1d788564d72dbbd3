"""Finds the scored cases that a record covers: by their scan, a near-duplicate or their patient."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

from medloom.core.console import warn_about_scores
from medloom.data.checks import CheckedCase
from medloom.data.duplicates import first_linked, near_duplicate_pairs
from medloom.data.records import source_name
from medloom.data.splits import IF_IDS_COINCIDE
from medloom.io.files import pretty_path
from medloom.io.records import CaseRecord, PrivateRecord, SourceRecord, token


class Leak(IntEnum):
    """What a record holds of a case. The more direct a leak, the higher it is."""

    NONE = 0
    UNKNOWN = 1
    """It holds neither the scan nor a copy, but its patients cannot be read."""
    PATIENT = 2
    NEAR_DUPLICATE = 3
    SCAN = 4


@dataclass(frozen=True)
class LeakCheck:
    """Compares the scored cases with records. It finds the near-duplicates once for all of them."""

    cases: Sequence[CheckedCase]
    others: Sequence[CheckedCase]
    """More cases of the same data. Recorded ones among them reveal their copies and patients."""
    private: PrivateRecord
    has_local_ids: bool
    """Whether the user says that these sources share no patients with any other."""
    originals: dict[str, int]
    """The same number for the checksums of all near-duplicates of an image."""

    @classmethod
    def of(
        cls,
        cases: Sequence[CheckedCase],
        others: Sequence[CheckedCase],
        private: PrivateRecord,
        has_local_ids: bool,
    ) -> "LeakCheck":
        given = {entry.stats.digest: entry.stats.signature for entry in (*cases, *others)}
        signatures = given | private.signatures
        first = first_linked(len(signatures), near_duplicate_pairs([*signatures.values()]))
        return cls(cases, others, private, has_local_ids, dict(zip(signatures, first, strict=True)))

    def leaks(self, record: CaseRecord) -> list[Leak]:
        """Returns what the record holds of each case."""
        scans, given = record.scans, [*self.cases, *self.others]
        originals = {self.originals[scan] for scan in scans if scan in self.originals}
        copies = [entry for entry in given if self.originals[entry.stats.digest] in originals]
        patients = {entry.case.identity for entry in copies}

        def leak(entry: CheckedCase, by_id: Leak) -> Leak:
            if entry.stats.digest in scans:
                return Leak.SCAN
            if self.originals[entry.stats.digest] in originals:
                return Leak.NEAR_DUPLICATE
            return Leak.PATIENT if entry.case.identity in patients else by_id

        return [*map(leak, self.cases, self._by_id(record))]

    def gaps(self, record: CaseRecord) -> Iterator[str]:
        """Says which leaks from the record could not have been seen."""
        without_id = sum(not entry.case.patient_id for entry in self.cases)
        if without_id and any(source.patients for source in record.sources):
            yield (
                f"The model's training data had patient ids, and {without_id:,} of these scans "
                "have none to check. Give them in a table with a `patient` column, or name that "
                "column with --set data.columns.patient=NAME."
            )
        if not record.scans <= self.originals.keys():
            yield (
                "Near-duplicates of the model's training scans cannot be recognised without its "
                "run folder, and that of its --init."
            )

    def _by_id(self, record: CaseRecord) -> list[Leak]:
        scans_of: dict[str, set[str]] = defaultdict(set)
        for entry in (*self.cases, *self.others):
            scans_of[source_name(entry.case.source.key)].add(entry.stats.digest)
        given = {scan for scans in scans_of.values() for scan in scans}
        tokens, unreadable = {}, set()
        for index, source in enumerate(record.sources):
            if key := self.private.key_of(source):
                tokens[index] = key, {*(source.patients or ())}
            elif source.patients != () and not given.issuperset(source.scans):
                unreadable.add(index)
        comparable = {
            name: self._comparable(
                record.sources, scans | {*self.private.first_scans.get(name, ())}
            )
            for name, scans in scans_of.items()
        }

        def leak(entry: CheckedCase) -> Leak:
            if not (patient := entry.case.patient_id):
                return Leak.NONE
            indices = comparable[source_name(entry.case.source.key)]
            readable = (tokens[index] for index in indices if index in tokens)
            if any(token(key, patient) in recorded for key, recorded in readable):
                return Leak.PATIENT
            return Leak.UNKNOWN if indices & unreadable else Leak.NONE

        return [*map(leak, self.cases)]

    def _comparable(self, sources: Sequence[SourceRecord], scans: set[str]) -> set[int]:
        """Returns the recorded sources whose ids mean the same as in the source of these scans."""
        same = {index for index, source in enumerate(sources) if not scans.isdisjoint(source.scans)}
        if self.has_local_ids:
            return same
        # That a run's sources had separate patients says nothing about a source that it never had.
        return same | {n for n, source in enumerate(sources) if not (same and source.has_local_ids)}


def needs_other_cases(record: CaseRecord, private: PrivateRecord, has_local_ids: bool) -> bool:
    """Returns whether the scans of other patients can tell more than `private` does."""
    return any(
        has_local_ids
        or source.has_local_ids
        or (source.patients != () and not private.key_of(source))
        or not all(scan in private.signatures for scan in source.scans)
        for source in record.sources
    )


def warn_of_leaks(
    cases: Sequence[CheckedCase], leaks: Sequence[Leak], subject: str, noun: str = "scans"
) -> None:
    """`subject` begins each sentence, as in "the model was trained on"."""
    inflates = "which inflates the metrics."
    messages = {
        Leak.SCAN: f"{subject} {{}}, {inflates}",
        Leak.NEAR_DUPLICATE: f"{subject} near-duplicates of {{}}, {inflates}",
        Leak.PATIENT: f"{subject} the patients of {{}}, {inflates} {IF_IDS_COINCIDE}",
        Leak.UNKNOWN: (
            f"it could not be checked whether {subject} the patients of {{}}. That needs "
            "the model's run folder, or the key of the user who trained it."
        ),
    }
    for kind, message in messages.items():
        found = [entry.case for entry, leak in zip(cases, leaks, strict=True) if leak is kind]
        details = [
            pretty_path(case.place) + f" (patient {case.patient})" * (kind is Leak.PATIENT)
            for case in found
            if kind is not Leak.UNKNOWN
        ]
        if found:
            count = f"{len(found):,} of these {len(cases):,} {noun}"
            warn_about_scores(message.format(count), details)
