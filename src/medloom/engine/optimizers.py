"""The optimiser and its parameter groups."""

from collections import defaultdict

from torch import Tensor, nn, optim

from medloom.core.errors import UserError, did_you_mean
from medloom.engine.adamw import AdamW
from medloom.engine.muon import Muon, is_kernel
from medloom.engine.settings import OptimizerSettings

VECTORS = "vectors"


def build_optimizer(network: nn.Module, settings: OptimizerSettings) -> optim.Optimizer:
    valid = [*dict(network.named_children()), VECTORS]
    for name in settings.groups:
        if name not in valid:
            raise UserError(
                f"optimizer.groups.{name} is no part of the network. {did_you_mean(name, valid)}"
            )
    by_scales: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for key, parameter in network.named_parameters():
        lr_scale = decay_scale = 1.0
        if settings.name == "muon" and is_kernel(parameter):
            lr_scale, decay_scale = settings.muon.lr_scale, settings.muon.decay_scale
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
    kind = Muon if settings.name == "muon" else AdamW
    return kind(groups, settings.lr, settings.betas, fused=True)


def set_rates(optimizer: optim.Optimizer, lr: float, weight_decay: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_scale"]
        group["weight_decay"] = weight_decay * group["decay_scale"]


def step_if(is_sound: Tensor, optimizer: optim.Optimizer) -> None:
    """A fused optimiser decides on its device, by the flag that `GradScaler` would hand it.

    MPS's kernels cannot be relied on to read that flag.
    """
    if optimizer.defaults["fused"] and not is_sound.is_mps:
        optimizer.found_inf = (~is_sound).float()  # type: ignore[attr-defined]
        optimizer.step()
    elif is_sound:
        optimizer.step()
