"""`metrics.jsonl` and TensorBoard, each with every step once."""

import json
import math
import os
from itertools import islice

from medloom.engine.method import Scores
from medloom.io.run_folder import RunFolder


class Logs:
    def __init__(self, run: RunFolder, steps_done: int) -> None:
        """Drops the steps after `steps_done`: they are about to be taken again."""
        from torch.utils.tensorboard import SummaryWriter

        self._lines = run.metrics.open("a+b")
        self._lines.seek(0)
        self._lines.truncate(sum(map(len, islice(self._lines, steps_done))))
        self._board = SummaryWriter(str(run.tensorboard), purge_step=steps_done + 1)

    def write(self, step: int, unix_time: float, figures: Scores) -> None:
        finite = {name: value for name, value in figures.items() if math.isfinite(value)}
        self._lines.write(json.dumps({"step": step, "time": unix_time, **finite}).encode() + b"\n")
        self._lines.flush()
        for name, value in finite.items():
            self._board.add_scalar(name, value, step)

    def sync(self) -> None:
        """A checkpoint must never be ahead of the logs on the disk."""
        os.fsync(self._lines.fileno())
        self._board.flush()

    def close(self) -> None:
        self._lines.close()
        self._board.close()
