"""A loss that is not finite costs its update. Several close together end the run."""

from collections import Counter, deque

from medloom.core.console import warn
from medloom.core.errors import RunStopped, listing
from medloom.engine.batches import cases_of_update
from medloom.engine.settings import TrainSettings
from medloom.engine.taken_step import TakenStep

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
