"""The optimisers (SGD, AdamW and Muon), their parameter groups and their schedules.

The learning rate and the weight decay are stateless functions of the step, counted from 0.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping
from functools import reduce
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn, optim

from medloom.core.errors import UserError, did_you_mean
from medloom.engine.adamw import AdamW
from medloom.engine.settings import OptimizerSettings, ScheduleSettings

VECTORS = "vectors"


def build_optimizer(
    network: nn.Module,
    settings: OptimizerSettings,
    lr_scales: Mapping[nn.Parameter, float] | None = None,
) -> optim.Optimizer:
    valid = [*dict(network.named_children()), VECTORS]
    for name in settings.groups:
        if name not in valid:
            raise UserError(
                f"optimizer.groups.{name} is not a part of the network. {did_you_mean(name, valid)}"
            )
    by_scales: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for key, parameter in network.named_parameters():
        lr_scale = decay_scale = 1.0
        if settings.name == "muon" and is_muon_kernel(parameter):
            lr_scale, decay_scale = settings.muon.lr_scale, settings.muon.decay_scale
        lr_scale *= (lr_scales or {}).get(parameter, 1)
        for name, group in settings.groups.items():
            if name == key.partition(".")[0] or (name == VECTORS and parameter.ndim <= 1):
                lr_scale, decay_scale = lr_scale * group.lr_scale, decay_scale * group.decay_scale
        if parameter.requires_grad:
            by_scales[lr_scale, decay_scale].append(parameter)
    groups = [
        {"params": parameters, "lr_scale": lr_scale, "decay_scale": decay_scale}
        for (lr_scale, decay_scale), parameters in by_scales.items()
    ]
    if settings.name == "sgd":
        nesterov = settings.nesterov and settings.momentum > 0
        return optim.SGD(groups, settings.lr, settings.momentum, nesterov=nesterov)
    optimizer_class = Muon if settings.name == "muon" else AdamW
    return optimizer_class(groups, settings.lr, settings.betas, settings.eps, fused=True)


def set_lr_and_decay(optimizer: optim.Optimizer, lr: float, weight_decay: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_scale"]
        group["weight_decay"] = weight_decay * group["decay_scale"]


def step_if(is_finite: Tensor, optimizer: optim.Optimizer) -> None:
    """Steps the optimiser only if `is_finite`.

    A fused optimiser decides on the device, from the flag that `GradScaler` would set. MPS's
    kernels cannot be relied on to read that flag.
    """
    if optimizer.defaults["fused"] and not is_finite.is_mps:
        optimizer.found_inf = (~is_finite).float()  # type: ignore[attr-defined]
        optimizer.step()
    elif is_finite:
        optimizer.step()


MIN_CHANNELS = 4
NEWTON_SCHULZ_STEPS = 3
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
"""Jordan's coefficients, which raise small singular values fast but do not quite converge to 1."""


def is_muon_kernel(weight: Tensor) -> bool:
    """Excludes first-layer and depthwise kernels, which have few directions to balance."""
    return weight.ndim >= 4 and min(weight.shape[:2]) >= MIN_CHANNELS


def orthogonalised(matrix: Tensor) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    (a, b, c), x = NEWTON_SCHULZ_COEFFICIENTS, matrix / matrix.norm().clamp(min=1e-7)
    # Each step multiplies x by a polynomial of its small Gram matrix, so x is touched only twice.
    gram, identity = x @ x.T, torch.eye(len(x), dtype=x.dtype, device=x.device)
    factors: list[Tensor] = []
    for step in range(NEWTON_SCHULZ_STEPS):
        gram = factors[-1] @ gram @ factors[-1] if step else gram
        factors.append(torch.addmm(gram, gram, gram, beta=b, alpha=c).add_(identity, alpha=a))
    return reduce(torch.mm, factors) @ x


class Muon(AdamW):
    """Muon (Jordan et al., 2024) for convolution kernels, and AdamW for all other parameters.

    A kernel's update is its momentum with all singular values set to about 1, so rare directions
    learn as fast as common ones. PyTorch's Muon takes only matrices, and always computes in bf16.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        first = self.param_groups[0]["params"][0]
        is_finite = getattr(self, "found_inf", first.new_zeros(())) == 0
        for group in self.param_groups:
            for weight in filter(is_muon_kernel, group["params"]):
                if weight.grad is not None:
                    self._update_kernel(weight, weight.grad, group, is_finite)
                    weight.grad = None  # so that AdamW skips it
        super().step()

    def _update_kernel(
        self, weight: nn.Parameter, gradient: Tensor, group: dict[str, Any], is_finite: Tensor
    ) -> None:
        if not (state := self.state[weight]):
            # AdamW's `load_state_dict` expects a step in every parameter's state.
            state |= {"step": torch.zeros(()), "momentum": torch.zeros_like(weight)}
        momentum, beta, lr = state["momentum"], group["betas"][0], group["lr"] * is_finite
        gradient = gradient.where(is_finite, momentum)
        nesterov = gradient.lerp_(momentum.lerp_(gradient, 1 - beta), beta).movedim(1, -1)
        direction = orthogonalised(nesterov.flatten(1)).reshape(nesterov.shape).movedim(-1, 1)
        weight.addcmul_(direction.add_(weight, alpha=group["weight_decay"]), -lr)


def stage_starts(settings: ScheduleSettings, steps: int) -> list[int]:
    """Returns the first step of each stage, followed by `steps`."""
    lengths = list(accumulate((stage.length for stage in settings.stages), initial=0.0))
    return [round(steps * length / lengths[-1]) for length in lengths]


def stage_of(settings: ScheduleSettings, step: int, steps: int) -> int:
    return bisect_right(stage_starts(settings, steps)[:-1], step) - 1


def lr_factor(settings: ScheduleSettings, step: int, steps: int) -> float:
    """Returns the learning rate as a fraction of its peak."""
    starts, index = stage_starts(settings, steps), stage_of(settings, step, steps)
    stage = settings.stages[index]
    step, steps = step - starts[index], starts[index + 1] - starts[index]

    warmup = round(steps * (settings.warmup if stage.warmup is None else stage.warmup))
    step += settings.counts_from_one
    if step < warmup:
        return stage.peak * (settings.start + (1 - settings.start) * step / warmup)
    if settings.shape == "step":
        interval = max(1, round(settings.step_interval * (steps - warmup)))
        return stage.peak * settings.step_factor ** ((step - warmup) // interval)
    last = steps if settings.ends_after_last_step else steps - 1
    if settings.counts_from_one:
        last = steps + (step == steps)
    progress = (step - warmup) / max(last - warmup, 1)
    decay = {
        "cosine": _cosine(progress),
        "polynomial": (1 - progress) ** settings.power,
        "constant": 1,
    }
    return stage.peak * (settings.end + (1 - settings.end) * decay[settings.shape])


def weight_decay(settings: OptimizerSettings, step: int, steps: int) -> float:
    first, last = settings.weight_decay, settings.final_weight_decay
    return first if last is None else last + (first - last) * _cosine(step / max(steps - 1, 1))


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
