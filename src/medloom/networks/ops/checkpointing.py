"""Gradient checkpointing, which saves memory by recomputing activations in the backward pass."""

from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.module_tracker import ModuleTracker


class Checkpointable(nn.Module):
    """A block of which only the input is stored when gradient checkpointing is enabled."""


def enable_gradient_checkpointing(network: nn.Module) -> None:
    for part in network.children():
        if isinstance(part, Checkpointable):
            part.forward = partial(checkpoint, part.forward, use_reentrant=False)
        else:
            enable_gradient_checkpointing(part)


def is_recomputation() -> bool:
    """Returns whether this forward pass is a repeat, which running statistics must not count."""
    return ModuleTracker().is_bw
