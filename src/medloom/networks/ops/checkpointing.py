"""Trading time for memory: activations that are computed again for the gradient."""

from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.module_tracker import ModuleTracker


class Checkpointable(nn.Module):
    """A part of a network of which `recompute_parts` keeps only the input."""


def enable_gradient_checkpointing(network: nn.Module) -> None:
    for part in network.children():
        if isinstance(part, Checkpointable):
            part.forward = partial(checkpoint, part.forward, use_reentrant=False)
        else:
            enable_gradient_checkpointing(part)


def is_recomputation() -> bool:
    """Running statistics have counted such a pass already."""
    return ModuleTracker().is_bw
