"""Clear messages for failures in training: a full disk, lack of memory, or a non-finite loss."""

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
from medloom.core.memory import is_out_of_memory
from medloom.engine.batches import cases_of_update, micro_batch_indices
from medloom.engine.logs import StepResult
from medloom.engine.method import Update
from medloom.engine.workers import START_METHOD
from medloom.io.files import pretty_path


@contextmanager
def explaining_failures(run: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Libraries wrap these errors in other exception types, but keep the message.
        message = " ".join(map(str, _exception_chain(error)))
        for code in (errno.ENOSPC, errno.EDQUOT):
            if os.strerror(code) in message:
                raise OSError(
                    code,
                    f"{os.strerror(code)}, in {pretty_path(run)}. Earlier checkpoints are kept. "
                    "Free some disk space, and run the same command to resume.",
                ) from None
        if "DataLoader worker (pid" in message:
            raise RunStopped(
                "a data loader worker was killed, which Linux does when memory runs out. "
                "Run the same command to resume, perhaps with fewer workers: --set workers=N."
                if START_METHOD
                else "a data loader worker ended. If a script calls medloom, put that call under "
                '`if __name__ == "__main__":`. If memory ran out, add --set workers=N for fewer.'
            ) from None
        raise


def _exception_chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__


@contextmanager
def explaining_out_of_memory(update: Update, device: torch.device) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        current, devices = len(micro_batch_indices(update.size)[0]), ranks.world_size()
        halved = devices * (math.ceil(current / devices) // 2)
        remedy = (
            f"Add --set {update.micro_batch_key}={halved} to the same command; the batch size "
            f"stays {update.size.total}."
            if halved
            else "Add --set recompute=true for gradient checkpointing, or start a run with a "
            "smaller patch size, image size or network."
        )
        raise UserError(
            f"{device} ran out of memory with {counted(current, 'sample')} at a time. {remedy}"
        ) from None


MAX_SKIPS, SKIP_WINDOW_STEPS = 5, 50


class SkipMonitor:
    """Warns of updates skipped for a non-finite loss, and stops the run if they recur."""

    def __init__(self, seed: int, steps_done: int) -> None:
        self.seed, self.has_learnt = seed, steps_done > 0
        self.recent: deque[tuple[int, list[str]]] = deque(maxlen=MAX_SKIPS)

    def check(self, result: StepResult, steps: int) -> None:
        step = result.number
        self.has_learnt = self.has_learnt or any(u.grad_norm.isfinite() for u in result.updates)
        if not (skipped := result.skipped()):
            if step == steps and not self.has_learnt:
                _report_overflows(steps)
            return
        names = {
            update.objective.case_name(case): None
            for update in skipped
            for case in cases_of_update(update, self.seed, step - 1)
        }
        self.recent.append((step, [*names]))
        problem = f"the loss or its gradient is not finite at step {step}"
        repeats = len(self.recent) == MAX_SKIPS and step - self.recent[0][0] < SKIP_WINDOW_STEPS
        if repeats or len(self.recent) == step == steps:  # or every step was skipped
            counts = Counter(name for _, batch in self.recent for name in batch)
            cases = [f"{name} (in {count} of them)" for name, count in counts.most_common()]
            raise RunStopped(
                f"{problem}, as in {len(self.recent) - 1} steps shortly before; the last "
                f"checkpoint is kept. Those steps contained\n{listing(cases)}\nCheck those cases, "
                "or start a new run with a lower optimizer.lr, or with --precision fp32."
            )
        warn(f"{problem}, so that update is skipped. Its batch contained\n{listing([*names])}")


def _report_overflows(steps: int) -> None:
    """In fp16 the first few gradients may overflow, while the loss scale is being found."""
    problem = "no step had a finite gradient in fp16, so the model is untrained."
    if steps >= MAX_SKIPS:
        raise RunStopped(f"{problem} Start a new run with more steps, or with --precision fp32.")
    warn(f"{problem} Take more steps.")
