"""The parts of the check, most valuable first, and the selection among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from gpu_check import parity, prediction, recipes, speed, training
from gpu_check.jobs import Context
from gpu_check.results import Result
from medloom.core.errors import UserError, did_you_mean

from steps.made_up import SIZES


@dataclass(frozen=True)
class Part:
    check: Callable[[Context, str, Result], None]
    names: Sequence[str]
    on_gpu: Sequence[str] | None = None
    """The checks that run by default, if not all of them fit into the time."""
    on_cpu: Sequence[str] | None = None


SAT = [name for name in recipes.STEPS if name.startswith("sat")]
PARTS = {
    "train": Part(training.check, ["bf16", "fp16"]),
    # SAT's parity tests exist only at the published size.
    "parity": Part(parity.check, ["hyspark", "byol", "ace", "sat"], on_cpu=["hyspark", "ace"]),
    "recipes": Part(recipes.check, [name for name in recipes.STEPS if name not in SAT]),
    "sat": Part(recipes.check, SAT),
    "speed": Part(speed.check, [*SIZES], on_cpu=["hyspark", "byol"]),
    "predict": Part(prediction.check, [*prediction.FULL]),
    "compile": Part(
        partial(speed.check, compiled=True), [*SIZES], ["hyspark", "ace-lora"], ["classify"]
    ),
}


def select(words: Sequence[str], on_gpu: bool) -> dict[str, list[str]]:
    """Returns the checks of each part. A word is a part, or one check, as in `speed/byol`."""
    valid = [*PARTS, *(f"{key}/{name}" for key, part in PARTS.items() for name in part.names)]
    selected: dict[str, list[str]] = {}
    for word in words or PARTS:
        if word not in valid:
            raise UserError(f"{word} is not a part or a check. {did_you_mean(word, valid)}")
        key, _, name = word.partition("/")
        part = PARTS[key]
        names = [name] if name else (part.on_gpu if on_gpu else part.on_cpu) or part.names
        selected[key] = [*dict.fromkeys([*selected.get(key, ()), *names])]
    return selected
