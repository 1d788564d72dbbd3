"""Measures the memory of training a planned network, without any data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from medloom.core.settings import resolved
from medloom.engine.hardware import Hardware
from medloom.engine.memory import META, step_memory_gb
from medloom.methods.planning.resources import Resources
from medloom.methods.planning.settings import PlannedRunConfig
from medloom.networks.encoders.base import Encoder
from medloom.networks.encoders.families import ENCODERS


def pass_memory_gb(
    config: PlannedRunConfig,
    patches: int,
    channels: int,
    build: Callable[[Encoder[Any]], nn.Module],
    losses: Callable[[nn.Module, Tensor], dict[str, Tensor]],
) -> float:
    """Returns the memory of computing `losses` and their gradient, for this many patches."""
    hardware = Hardware(META, Resources.of(config).hardware.precision)
    with META:
        encoder = ENCODERS[config.network](config.tree(), channels)
        network = hardware.place(build(encoder))
    encoder.set_up_for_training(network, config.recompute)

    def backward() -> None:
        shape = patches, channels, *resolved(config.crop)
        images = torch.empty(shape, dtype=hardware.dtype, device=META)
        with hardware.autocast():
            terms = losses(network, images)
        torch.autograd.backward([*terms.values()])

    return step_memory_gb(network, config.optimizer, backward)
