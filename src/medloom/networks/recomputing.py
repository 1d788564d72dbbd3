"""Trading time for memory: activations that are computed again for the gradient."""

from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.module_tracker import ModuleTracker


class Recomputable(nn.Module):
    """A part of a network of which `recompute_parts` keeps only the input."""


def recompute_parts(network: nn.Module) -> None:
    for part in network.children():
        if isinstance(part, Recomputable):
            part.forward = partial(checkpoint, part.forward, use_reentrant=False)
        else:
            recompute_parts(part)


def is_second_pass() -> bool:
    """Running statistics have counted such a pass already."""
    return ModuleTracker().is_bw
