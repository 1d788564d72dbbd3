"""A step that the device may still be working on. Only reading it waits for the device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from medloom.engine.method import Batch, Scores, Update


@dataclass(frozen=True)
class TakenUpdate:
    update: Update
    terms: dict[str, Tensor]
    grad_norm: Tensor
    is_sound: Tensor
    """Whether the loss and its gradient were finite."""
    watched: Batch


@dataclass(frozen=True)
class TakenStep:
    number: int
    """From 1."""
    unix_time: float
    rates: Scores
    updates: list[TakenUpdate]

    def skipped(self) -> list[Update]:
        return [own.update for own in self.updates if not own.is_sound]

    def figures(self) -> Scores:
        """Of the global batch. A method may keep count of them, so ask once."""
        terms = {name: term for own in self.updates for name, term in own.terms.items()}
        largest_norm = torch.stack([own.grad_norm for own in self.updates]).max()
        *values, grad_norm = torch.stack([*terms.values(), largest_norm]).tolist()
        figures = {"loss": sum(values), **self.rates, "grad_norm": grad_norm}
        if len(terms) > 1:
            figures |= {f"loss/{name}": value for name, value in zip(terms, values, strict=True)}
        for own in self.updates:
            figures |= own.update.objective.figures({k: v.cpu() for k, v in own.watched.items()})
        return figures
