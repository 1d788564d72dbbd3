"""How many of the training patients keep their labels in a trial: a fraction, or a number."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from medloom.core.errors import UserError, counted
from medloom.core.settings import Tree
from medloom.data.cases import Case
from medloom.data.splits import fraction_of_patients, number_of_patients

Numbers = str | float | Sequence[float]


@dataclass(frozen=True, order=True)
class Subset:
    fraction: float
    patients: int | None = None
    """If it is set, the other patients' scans remain, as unlabelled ones."""

    def data_settings(self, seed: int) -> Tree:
        if self.patients:
            return {"labelled_patients": self.patients, "share_seed": seed}
        return {"train_share": self.fraction, "share_seed": seed}

    def choose(self, cases: Sequence[Case], seed: int) -> list[Case]:
        return fraction_of_patients(cases, self.fraction, seed)

    @classmethod
    def of_patients(cls, count: int, cases: Sequence[Case]) -> "Subset":
        number_of_patients(cases, count, seed=0)  # refuses too many before any trial is run
        return cls(count / len({case.patient_key for case in cases}), count)

    def __str__(self) -> str:
        if self.patients:
            return counted(self.patients, "labelled patient")
        return f"{self.fraction * 100:g}% of the labels"


def parse_fractions(text: Numbers) -> list[float]:
    values = _numbers(text)
    if not values or not all(0 < fraction <= 1 for fraction in values):
        raise UserError(f"--fractions is {text}. Give fractions above 0 and up to 1, as in 0.1,1.")
    return values


def parse_patients(text: Numbers) -> list[int]:
    values = _numbers(text)
    if not values or not all(count >= 1 and count.is_integer() for count in values):
        raise UserError(f"--patients is {text}. Give whole numbers from 1, as in 1,3,7.")
    return [*map(int, values)]


def _numbers(text: Numbers) -> list[float]:
    parts = (
        text if isinstance(text, Iterable) and not isinstance(text, str) else str(text).split(",")
    )
    try:
        return sorted({float(part) for part in parts})
    except (TypeError, ValueError):
        return []
