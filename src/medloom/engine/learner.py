"""A network with its optimiser: one step, and one validation."""

from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from medloom.core import ranks
from medloom.core.errors import UserError, did_you_mean
from medloom.core.seeds import torch_seed
from medloom.engine import schedules
from medloom.engine.batches import passes_of, spread_over, updates_of_step
from medloom.engine.gradients import backward
from medloom.engine.hardware import Hardware
from medloom.engine.method import Batch, Method, Scores, Update, Validation
from medloom.engine.optimizers import build_optimizer, set_rates
from medloom.engine.settings import TrainSettings


class Learner:
    def __init__(self, method: Method, settings: TrainSettings, hardware: Hardware) -> None:
        self.method, self.settings, self.hardware = method, settings, hardware
        torch.manual_seed(torch_seed(settings.seed, "weights"))
        self.network = hardware.place(method.build_network())
        self._frozen = _freeze(self.network, settings.freeze)
        self.optimizer = build_optimizer(self.network, settings.optimizer)
        self.scaler = torch.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self.skipped: list[Update] = []
        """Those of the last step whose loss or gradient was not finite."""
        self._set_training()

    @cached_property
    def _running_statistics(self) -> list[Tensor]:
        return [own for name, own in self.network.named_buffers() if ".running_" in name]

    def update(self, micro_batches: list[Batch], step: int, steps: int) -> Scores:
        """Step `step` of `steps`, counted from 0. Returns the global batch's figures."""
        settings, schedule = self.settings.optimizer, self.method.schedule(self.settings.schedule)
        torch.manual_seed(torch_seed(self.settings.seed, "dropout", step, ranks.rank()))
        if self.method.restarts_optimizer and step in schedules.stage_starts(schedule, steps):
            self.optimizer.state.clear()
        lr = settings.lr * schedules.rate_factor(schedule, step, steps)
        decay = schedules.weight_decay(settings, step, steps)
        set_rates(self.optimizer, lr, decay)

        terms: dict[str, Tensor] = {}
        further: Scores = {}
        norms, waiting = [], iter(micro_batches)
        self.skipped = []
        for update in updates_of_step(self.method, self.settings, step, steps):
            own = islice(waiting, len(passes_of(update.size)))
            self.optimizer.zero_grad()
            buffers = [(own, own.clone()) for own in self._running_statistics]
            own_terms = backward(
                update.objective,
                self.network,
                [self.hardware.move(batch) for batch in own],
                update.size.whole,
                self.hardware,
                self.scaler,
            )
            terms |= own_terms
            norms.append(norm := self._clipped_norm())
            # Both are those of the global batch, so every process decides alike. In fp16 an
            # overflowing gradient is routine, and the scaler sees to it.
            watched = [*own_terms.values(), *([] if self.scaler.is_enabled() else [norm])]
            if torch.stack(watched).isfinite().all():
                self.scaler.step(self.optimizer)
                further |= update.objective.after_update(self.network)
            else:
                self.skipped.append(update)
                for buffer, before in buffers:
                    buffer.copy_(before)
            self.scaler.update()

        *values, grad_norm = torch.stack([*terms.values(), torch.stack(norms).max()]).tolist()
        parts = {f"loss/{name}": value for name, value in zip(terms, values, strict=True)}
        figures = {"loss": sum(values), "lr": lr, "weight_decay": decay, "grad_norm": grad_norm}
        return figures | (parts if len(parts) > 1 else {}) | further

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
        cases = spread_over(self.method.validation_size, most_cases)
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
