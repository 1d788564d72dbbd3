"""Holds a network and its optimiser, and runs single training steps and validations."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from medloom.core import ranks
from medloom.core.errors import UserError, did_you_mean
from medloom.core.seeds import torch_seed
from medloom.engine.batches import evenly_spaced, updates_of_step
from medloom.engine.exchange import GradientExchange
from medloom.engine.failures import explaining_out_of_memory
from medloom.engine.gradients import backward
from medloom.engine.hardware import Hardware
from medloom.engine.logs import StepResult, UpdateResult
from medloom.engine.method import Batch, Method, Scores, Update, Validation
from medloom.engine.optimizers import (
    build_optimizer,
    lr_factor,
    set_lr_and_decay,
    step_if,
    weight_decay,
)
from medloom.engine.pace import schedule_position, starts_stage
from medloom.engine.settings import TrainSettings

MIN_LOSS_SCALE = 0.1


class Trainer:
    def __init__(self, method: Method, settings: TrainSettings, hardware: Hardware) -> None:
        self.method, self.settings, self.hardware = method, settings, hardware
        torch.manual_seed(torch_seed(settings.seed, "weights"))
        self.network = hardware.place(method.build_network())
        self._frozen = _freeze(self.network, settings.freeze)
        self.optimizer = build_optimizer(
            self.network, settings.optimizer, method.lr_scales(self.network)
        )
        is_scaled = hardware.precision == "fp16" and hardware.device.type != "meta"
        self.scaler = torch.GradScaler(hardware.device.type, enabled=is_scaled)
        self._exchanges: dict[str, GradientExchange] = defaultdict(
            partial(GradientExchange, self.network, overlaps=hardware.device.type == "cuda")
        )
        self.evaluating_s = self.last_validation_s = 0.0
        """The seconds spent outside the steps so far, and those of the last validation."""
        self._set_training()

    @property
    def steps(self) -> int:
        assert self.settings.steps is not None
        return self.settings.steps

    @cached_property
    def _running_statistics(self) -> list[Tensor]:
        return [buffer for name, buffer in self.network.named_buffers() if ".running_" in name]

    def update(self, micro_batches: list[Batch], step: int, steps: int) -> Scores:
        """Takes a step, and waits for its metrics."""
        return self.take_step(micro_batches, step, steps).metrics()

    def take_step(self, micro_batches: list[Batch], step: int, steps: int) -> StepResult:
        """Takes step `step` of `steps`, counted from 0, without synchronising with the device."""
        settings, schedule = self.settings.optimizer, self.method.schedule(self.settings.schedule)
        torch.manual_seed(torch_seed(self.settings.seed, "dropout", step, ranks.rank()))
        if self.method.restarts_optimizer and starts_stage(self.method, self.settings, step, steps):
            self.optimizer.state.clear()
        position = schedule_position(self.settings, step, steps)
        lr = settings.lr * lr_factor(schedule, *position)
        decay = weight_decay(settings, *position)
        set_lr_and_decay(self.optimizer, lr, decay)

        results, remaining = [], iter(micro_batches)
        for update in updates_of_step(self.method, self.settings, step, steps):
            batches = islice(remaining, update.size.accumulation_steps)
            with explaining_out_of_memory(update, self.hardware.device):
                results.append(self._run_update(update, batches))
        return StepResult(step + 1, time.time(), {"lr": lr, "weight_decay": decay}, results)

    def _run_update(self, update: Update, micro_batches: Iterable[Batch]) -> UpdateResult:
        objective, statistics = update.objective, self._running_statistics
        self.optimizer.zero_grad()
        before = torch.cat(statistics) if statistics else None
        terms = self.backward(update, micro_batches)
        norm = self._clip_gradients()
        # The loss and the norm are those of the global batch, so all ranks decide alike.
        if self.scaler.is_enabled():
            # An overflowing gradient is routine until the scale is too low to be the cause.
            may_overflow = self.scaler.scale(torch.ones_like(norm)) > MIN_LOSS_SCALE
            is_finite = torch.stack([*terms.values()]).isfinite().all()
            is_finite &= norm.isfinite() | may_overflow
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            is_finite = torch.stack([*terms.values(), norm]).isfinite().all()
            step_if(is_finite, self.optimizer)
        if before is not None:
            kept = torch.cat(statistics).where(is_finite, before)
            torch.split_with_sizes_copy(kept, [*map(len, statistics)], out=statistics)
        return UpdateResult(update, terms, norm, is_finite, objective.after_update(self.network))

    def backward(self, update: Update, micro_batches: Iterable[Batch]) -> dict[str, Tensor]:
        objective, hardware = update.objective, self.hardware
        moved = [hardware.move(batch, objective.on_host) for batch in micro_batches]
        size, exchange = update.size.total, self._exchanges[update.name]
        return backward(objective, self.network, moved, size, hardware, self.scaler, exchange)

    def _clip_gradients(self) -> Tensor:
        """Clips the gradients, skipping parameters without one, and returns the norm before it."""
        self.scaler.unscale_(self.optimizer)
        trained = [weight for weight in self.network.parameters() if weight.grad is not None]
        gradients = [weight.grad for weight in trained if weight.grad is not None]
        norm = nn.utils.get_total_norm(gradients)
        if clip := self.settings.optimizer.clip:
            nn.utils.clip_grads_with_norm_(trained, clip, norm)
        return norm

    def begin(self) -> None:
        with self.evaluating():
            self.method.begin(self.network)

    def validate(self, max_cases: int) -> Validation:
        """Scores evenly spaced validation cases, which are split across the ranks."""
        cases = evenly_spaced(self.method.validation_size, max_cases)
        before_s = self.evaluating_s
        with self.evaluating():
            validation = self.method.validate(self.network, cases)
        self.last_validation_s = self.evaluating_s - before_s
        return validation

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        started = time.perf_counter()
        self.network.eval()
        with torch.no_grad(), self.hardware.autocast():
            yield
        self.evaluating_s += time.perf_counter() - started
        self._set_training()

    def _set_training(self) -> None:
        self.network.train()
        if self._frozen:
            self._frozen.eval()
        for name, layer in self.network.named_modules() if self.settings.freeze_batch_norm else ():
            if isinstance(layer, _BatchNorm) and "encoder" in name.split("."):
                layer.eval()

    def state(self) -> dict[str, Any]:
        state = {name: part.state_dict() for name, part in self._stateful().items()}
        if self.method.base_digest:
            state["base_digest"] = self.method.base_digest
            for key in self._frozen_parameters():
                del state["network"][key]
        return state

    def restore(self, state: dict[str, Any]) -> None:
        if "base_digest" in state:
            if state["base_digest"] != self.method.base_digest:
                raise UserError(
                    "the checkpoint was trained with different frozen weights. "
                    "Give the base model that the run was started with, or choose another --out."
                )
            state = state | {"network": self._frozen_parameters() | state["network"]}
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])
        # A fused optimiser reads raw memory, and another device may have used another layout.
        for weight, moments in self.optimizer.state.items():
            for name, moment in moments.items():
                if moment is not None and moment.shape == weight.shape:
                    moments[name] = torch.empty_like(weight).copy_(moment)

    def _frozen_parameters(self) -> dict[str, nn.Parameter]:
        return {
            key: parameter
            for key, parameter in self.network.named_parameters()
            if not parameter.requires_grad
        }

    def _stateful(self) -> dict[str, Any]:
        return {"network": self.network, "optimizer": self.optimizer, "scaler": self.scaler}


def _freeze(network: nn.Module, name: str | None) -> nn.Module | None:
    if name is None:
        return None
    parts = dict(network.named_children())
    if name not in parts:
        raise UserError(f"freeze={name} is not a part of the network. {did_you_mean(name, parts)}")
    return parts[name].requires_grad_(False)
