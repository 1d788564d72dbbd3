"""Noticing that the features collapse. The loss cannot: a constant output scores a perfect 0."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from medloom.core.console import warn
from medloom.engine.method import Scores

LEAST_SPREAD = 0.1
PATIENCE_STEPS = 50


def collapse_figures(projections: Tensor) -> Scores:
    """Of a (B, E) batch. `spread` is 1 for evenly spread directions and 0 for a constant output.

    `rank` is about how many directions are in use.
    """
    if not projections.isfinite().all():
        return {}
    directions = F.normalize(projections.double(), dim=1)
    spread = math.sqrt(directions.shape[1]) * directions.std(0).mean()
    strengths = torch.linalg.svdvals(directions - directions.mean(0))
    rank = torch.special.entr(F.normalize(strengths, p=1, dim=0)).sum().exp()
    return {"spread": float(spread), "rank": float(rank)}


class CollapseWatch:
    """Warns once."""

    def __init__(self) -> None:
        self.low_steps, self.warned = 0, False

    def see_spread(self, spread: float) -> None:
        self.low_steps = self.low_steps + 1 if spread < LEAST_SPREAD else 0
        if self.low_steps == PATIENCE_STEPS:
            self._warn(f"`spread` has been under {LEAST_SPREAD} for {PATIENCE_STEPS} steps")

    def see_constant_features(self) -> None:
        # Alone it is no sign: early on, running statistics can lag far enough to cause it.
        if self.low_steps:
            self._warn("every validation image gives the same ones")

    def _warn(self, sign: str) -> None:
        if not self.warned:
            warn(
                f"the features have collapsed: {sign}, so the encoder tells nothing apart. "
                "Start a new run with a lower optimizer.lr or a larger --batch-size."
            )
        self.warned = True
