"""Plain words for what the machine does to a run."""

import errno
import math
import os
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from medloom.core import ranks
from medloom.core.console import warn
from medloom.core.errors import RunStopped, UserError, counted, listing
from medloom.engine.batches import cases_of_update, micro_batch_indices
from medloom.engine.logs import TakenStep
from medloom.engine.method import Update
from medloom.engine.settings import TrainSettings
from medloom.io.files import pretty_path


@contextmanager
def explaining_failures(run: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Libraries wrap these in errors of their own, but keep the words.
        words = " ".join(map(str, _with_causes(error)))
        for number in (errno.ENOSPC, errno.EDQUOT):
            if os.strerror(number) in words:
                raise OSError(
                    number,
                    f"{os.strerror(number)}, in {pretty_path(run)}. Any checkpoint from before is kept: "
                    "make room, and run the same command to go on.",
                ) from None
        if "DataLoader worker (pid" in words:
            raise RunStopped(
                "a process that loads samples was killed, as Linux does when memory runs out. "
                "Run the same command to go on, perhaps with fewer: --set workers=N."
            ) from None
        raise


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__


SIGNS = ("out of memory", "can't allocate memory", "not enough memory")
"""Only CUDA has an error class of its own. These are its words, MPS's, and the CPU's."""


@contextmanager
def advising_on_memory(update: Update, device: torch.device) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not any(sign in str(error) for sign in SIGNS):
            raise
        held, devices = len(micro_batch_indices(update.size)[0]), ranks.world_size()
        fewer = devices * (math.ceil(held / devices) // 2)
        key = ".".join(filter(None, [update.name, "micro_batch_size"]))
        remedy = (
            f"Add --set {key}={fewer} to the same command; the batch stays {update.size.whole}."
            if fewer
            else "Add --set recompute=true, or start a run with a smaller crop, image or network."
        )
        raise UserError(
            f"{device} ran out of memory with {counted(held, 'sample')} at a time. {remedy}"
        ) from None


MOST_SKIPS, AMONG_STEPS = 5, 50


class Skips:
    def __init__(self, settings: TrainSettings) -> None:
        self.settings = settings
        self.latest: deque[tuple[int, list[str]]] = deque(maxlen=MOST_SKIPS)

    def check(self, taken: TakenStep) -> None:
        if not (skipped := taken.skipped()):
            return
        settings, step = self.settings, taken.number
        names = {
            update.objective.case_name(case): None
            for update in skipped
            for case in cases_of_update(update, settings.seed, step - 1)
        }
        self.latest.append((step, [*names]))
        fault = f"the loss or its gradient is not finite at step {step}"
        repeats = len(self.latest) == MOST_SKIPS and step - self.latest[0][0] < AMONG_STEPS
        if repeats or len(self.latest) == step == settings.steps:  # or no step was sound
            counts = Counter(name for _, own in self.latest for name in own)
            cases = [f"{name} (in {count} of them)" for name, count in counts.most_common()]
            raise RunStopped(
                f"{fault}, as in {len(self.latest) - 1} steps shortly before; the last checkpoint "
                f"is kept. Those steps held\n{listing(cases)}\nCheck those cases, or start a new "
                "run with a lower optimizer.lr, or with --precision fp32."
            )
        warn(f"{fault}, so that update is skipped. It held\n{listing([*names])}")
