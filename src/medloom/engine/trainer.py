"""A network with its optimiser: one step, and one validation."""

import time
from collections.abc import Iterable
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from medloom.core import ranks
from medloom.core.errors import UserError, did_you_mean
from medloom.core.seeds import torch_seed
from medloom.engine import schedules
from medloom.engine.batches import evenly_spaced, micro_batch_indices, updates_of_step
from medloom.engine.failures import advising_on_memory
from medloom.engine.gradients import backward
from medloom.engine.hardware import Hardware
from medloom.engine.logs import TakenStep, TakenUpdate
from medloom.engine.method import Batch, Method, Scores, Update, Validation
from medloom.engine.optimizers import build_optimizer, set_lr_and_decay, step_if
from medloom.engine.settings import TrainSettings


class Trainer:
    def __init__(self, method: Method, settings: TrainSettings, hardware: Hardware) -> None:
        self.method, self.settings, self.hardware = method, settings, hardware
        torch.manual_seed(torch_seed(settings.seed, "weights"))
        self.network = hardware.place(method.build_network())
        self._frozen = _freeze(self.network, settings.freeze)
        self.optimizer = build_optimizer(self.network, settings.optimizer)
        self.scaler = torch.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self._set_training()

    @cached_property
    def _running_statistics(self) -> list[Tensor]:
        return [own for name, own in self.network.named_buffers() if ".running_" in name]

    def update(self, micro_batches: list[Batch], step: int, steps: int) -> Scores:
        """Takes a step, and waits for its figures."""
        return self.take_step(micro_batches, step, steps).figures()

    def take_step(self, micro_batches: list[Batch], step: int, steps: int) -> TakenStep:
        """Step `step` of `steps`, counted from 0. It never waits for the device."""
        settings, schedule = self.settings.optimizer, self.method.schedule(self.settings.schedule)
        torch.manual_seed(torch_seed(self.settings.seed, "dropout", step, ranks.rank()))
        if self.method.restarts_optimizer and step in schedules.stage_starts(schedule, steps):
            self.optimizer.state.clear()
        lr = settings.lr * schedules.lr_factor(schedule, step, steps)
        decay = schedules.weight_decay(settings, step, steps)
        set_lr_and_decay(self.optimizer, lr, decay)

        taken, waiting = [], iter(micro_batches)
        for update in updates_of_step(self.method, self.settings, step, steps):
            with advising_on_memory(update, self.hardware.device):
                taken.append(
                    self._take(update, islice(waiting, len(micro_batch_indices(update.size))))
                )
        return TakenStep(step + 1, time.time(), {"lr": lr, "weight_decay": decay}, taken)

    def _take(self, update: Update, micro_batches: Iterable[Batch]) -> TakenUpdate:
        objective, statistics = update.objective, self._running_statistics
        self.optimizer.zero_grad()
        before = torch.cat(statistics) if statistics else None
        moved = [self.hardware.move(batch, objective.on_host) for batch in micro_batches]
        terms = backward(
            objective, self.network, moved, update.size.whole, self.hardware, self.scaler
        )
        norm = self._clipped_norm()
        # Both are those of the global batch, so every process decides alike.
        if self.scaler.is_enabled():  # an overflowing gradient is routine, and the scaler skips it
            is_finite = torch.stack([*terms.values()]).isfinite().all()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            is_finite = torch.stack([*terms.values(), norm]).isfinite().all()
            step_if(is_finite, self.optimizer)
        if before is not None:
            kept = torch.cat(statistics).where(is_finite, before)
            torch.split_with_sizes_copy(kept, [*map(len, statistics)], out=statistics)
        return TakenUpdate(update, terms, norm, is_finite, objective.after_update(self.network))

    def _clipped_norm(self) -> Tensor:
        """The gradient's, before it is clipped. A weight without one stays as it is."""
        self.scaler.unscale_(self.optimizer)
        trained = [weight for weight in self.network.parameters() if weight.grad is not None]
        norm = nn.utils.get_total_norm(
            [weight.grad for weight in trained if weight.grad is not None]
        )
        if clip := self.settings.optimizer.clip:
            nn.utils.clip_grads_with_norm_(trained, clip, norm)
        return norm

    @torch.no_grad()
    def begin(self) -> None:
        with self.hardware.autocast():
            self.method.begin(self.network.eval())
        self._set_training()

    @torch.no_grad()
    def validate(self, most_cases: int) -> Validation:
        """The scores of evenly spread validation cases, which the processes share."""
        cases = evenly_spaced(self.method.validation_size, most_cases)
        with self.hardware.autocast():
            validation = self.method.validate(self.network.eval(), cases)
        self._set_training()
        return validation

    def _set_training(self) -> None:
        self.network.train()
        if self._frozen:
            self._frozen.eval()

    def state(self) -> dict[str, Any]:
        state = {name: part.state_dict() for name, part in self._stateful().items()}
        if self.method.base_digest:
            state["base_digest"] = self.method.base_digest
            for key in self._left_out():
                del state["network"][key]
        return state

    def restore(self, state: dict[str, Any]) -> None:
        if "base_digest" in state:
            if state["base_digest"] != self.method.base_digest:
                raise UserError(
                    "the checkpoint was trained on other frozen weights than these. "
                    "Give the base that the run was started with, or choose another --out."
                )
            state = state | {"network": self._left_out() | state["network"]}
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])
        # A fused optimiser walks raw memory, and another device may have laid it out otherwise.
        for weight, moments in self.optimizer.state.items():
            for name, moment in moments.items():
                if moment is not None and moment.shape == weight.shape:
                    moments[name] = torch.empty_like(weight).copy_(moment)

    def _left_out(self) -> dict[str, nn.Parameter]:
        return {key: own for key, own in self.network.named_parameters() if not own.requires_grad}

    def _stateful(self) -> dict[str, Any]:
        return {"network": self.network, "optimizer": self.optimizer, "scaler": self.scaler}


def _freeze(network: nn.Module, name: str | None) -> nn.Module | None:
    if name is None:
        return None
    parts = dict(network.named_children())
    if name not in parts:
        raise UserError(f"freeze={name} is no part of the network. {did_you_mean(name, parts)}")
    return parts[name].requires_grad_(False)
