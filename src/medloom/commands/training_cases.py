"""Which cases a run trains and validates on, all checked before the long work."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from medloom.core.console import note, warn
from medloom.core.errors import UserError, counted
from medloom.data.cases import Case, unique_names
from medloom.data.discover import discover
from medloom.data.labels import Labels, label_key, merge_labels
from medloom.data.settings import DataSettings
from medloom.data.splits import assign_splits, first_cases, patients_in_two_splits
from medloom.data.survey import CheckedCase, stop_at_errors, survey
from medloom.io.files import shown

NOTHING_DONE = "Nothing was trained. `medloom inspect DATA` checks the data again."


@dataclass(frozen=True)
class TrainingCases:
    train: Sequence[CheckedCase]
    val: Sequence[CheckedCase]
    labels: Labels
    split_rows: Sequence[dict[str, str]]
    """The lines of `splits.csv`."""

    def digest(self) -> str:
        """Changes with anything in the data that would change the weights."""
        cases = [
            (
                case.facts.digest,
                case.facts.mask_digest,
                case.facts.spacing_mm,
                case.facts.modalities,
                case.labels,
            )
            for case in self.train
        ]
        return hashlib.sha256(json.dumps(cases).encode()).hexdigest()


def select_cases(
    settings: DataSettings, needs_masks: bool, channel_names: Sequence[str]
) -> TrainingCases:
    """`channel_names` are those of `--init`, whose order of channels the run keeps."""
    found = discover(settings, channel_names=channel_names)
    cases = assign_splits(found.cases)
    used = _used(cases, settings, needs_masks)
    checked = survey([case if needs_masks else replace(case, mask=None) for case in used])
    stop_at_errors(
        [*found.problems, *checked.problems, *patients_in_two_splits(cases)], NOTHING_DONE
    )
    if needs_masks and not any(case.mask for case in cases):
        raise UserError(
            "no scan has a mask. Give the folder that holds both `images/` and `labels/`, "
            "a table with a `mask` column, or a Decathlon or nnU-Net folder."
        )
    train, val = (
        [case for case in checked.cases if case.case.split == split] for split in ("train", "val")
    )
    if not train:
        kind = "scan with a mask" if needs_masks else "scan"
        raise UserError(
            f"no {kind} is in the train split. Give a table whose `split` column has some."
        )
    _check_alike(train, val)
    in_use = set(map(id, used))
    rows = [
        {
            "case": name,
            "image": ";".join(map(str, case.images)),
            "mask": str(case.mask or ""),
            "patient": case.patient,
            "split": str(case.split) if id(case) in in_use or case.split == "test" else "unused",
        }
        for name, case in zip(unique_names(cases), cases, strict=True)
    ]
    return TrainingCases(train, val, _labels(train) if needs_masks else {}, rows)


def _used(cases: Sequence[Case], settings: DataSettings, needs_masks: bool) -> list[Case]:
    usable = [case for case in cases if case.mask or not needs_masks]
    if 0 < len(usable) < len(cases):
        note(f"Leaving out {counted(len(cases) - len(usable), 'scan')} without a mask.")
    train = [case for case in usable if case.split == "train"]
    if settings.train_cases:
        if settings.train_cases > len(train) > 0:
            raise UserError(
                f"data.train_cases is {settings.train_cases}, but there are only {len(train)}. "
                "Lower it."
            )
        train = first_cases(train, settings.train_cases)
    return train + [case for case in usable if case.split == "val"]


def _check_alike(train: Sequence[CheckedCase], val: Sequence[CheckedCase]) -> None:
    first, seen = train[0], {case.facts.modalities for case in train}
    for case in (*train, *val):
        path, modalities = shown(case.case.images[0]), case.facts.modalities
        if len(modalities) != len(first.facts.modalities):
            raise UserError(
                f"{path} has {counted(len(modalities), 'channel')}, "
                f"but {shown(first.case.images[0])} "
                f"has {len(first.facts.modalities)}. Give every case the same channels."
            )
        if modalities not in seen:
            raise UserError(
                f"{path} is for validation and is {'+'.join(modalities)}, "
                "which no training scan is. "
                "Correct its modality (--set data.modality=NAME), or move it to another split."
            )
    if guessed := Counter(
        case.facts.modalities[0] for case in train if case.facts.modalities != case.case.modalities
    ):
        counts = " and ".join(f"{count} {modality}" for modality, count in guessed.items())
        note(
            f"No modality is named; by their values, the scans are {counts}. "
            "--set data.modality=NAME overrules that."
        )


def _labels(train: Sequence[CheckedCase]) -> Labels:
    labels = merge_labels({case.case.source.path: case.labels for case in train}.values())
    present = {label_key(case.labels[value]) for case in train for value in case.facts.mask_values}
    if not present:
        raise UserError(
            "every training mask is empty, so there is nothing to learn. Check the masks."
        )
    if absent := [name for name in labels.values() if label_key(name) not in present]:
        warn(f"no training mask holds {', '.join(absent)}, so the model cannot learn to find that.")
    return labels
