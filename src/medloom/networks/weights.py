"""Loading another model's weights into a network, and renaming published tensors."""

import re
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn

from medloom.core.errors import counted
from medloom.io.files import UnusableFile, pretty_path

_TAKE_CHANNELS = (nn.Conv2d, nn.Conv3d, nn.Linear)


def misfits(wanted: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> list[str]:
    """A line for each tensor that keeps `given` from being a whole state of the network."""
    faults = [f"{key} is missing" for key in wanted if key not in given]
    faults += [f"{key} is not expected" for key in given if key not in wanted]
    # A kernel of 1 is a matrix here, so axes of length 1 do not count.
    return faults + [
        f"{key} is {list(given[key].shape)}, not {list(weight.shape)}"
        for key, weight in wanted.items()
        if key in given and given[key].squeeze().shape != weight.squeeze().shape
    ]


def load_initial_weights(network: nn.Module, given: dict[str, Tensor], path: Path) -> str:
    """Loads what fits, which must include the whole encoder, and says how much that was."""
    state, given, adapted = network.state_dict(), dict(given), ""
    layers = network.get_submodule("encoder").named_modules(prefix="encoder")
    first = next(f"{name}.weight" for name, own in layers if isinstance(own, _TAKE_CHANNELS))
    channels = state[first].shape[1]
    if first in given and (before := given[first].shape[1]) != channels:
        # A scan with the same values in every channel gives the response it gave before.
        shared = given[first].sum(1, keepdim=True) / channels
        given[first] = shared.repeat_interleave(channels, dim=1)
        adapted = f" The first layer was adapted from {counted(before, 'channel')} to {channels}."
    fitting = {
        key: given[key] for key in state if key in given and given[key].shape == state[key].shape
    }
    encoder = {key for key in (*state, *given) if key.startswith("encoder.")}
    if unfit := sorted(encoder - set(fitting)):
        raise UnusableFile(
            path,
            f"does not fit this network: {1 - len(unfit) / len(encoder):.0%} of the encoder's "
            f"tensors match, and {unfit[0]} does not. Give another model to --init.",
        )
    network.load_state_dict(state | fitting)
    loaded, total = (sum(map(Tensor.numel, part.values())) for part in (fitting, state))
    new = sorted({key.partition(".")[0] for key in state.keys() - fitting.keys()})
    fresh = f" New: {', '.join(new)}." if new else ""
    return (
        f"Loaded 100% of the encoder, {100 * loaded // total}% of all weights, "
        f"from {pretty_path(path)}.{fresh}{adapted}"
    )


def rename_key(published: str, renames: Mapping[str, str]) -> str:
    """Empty for a tensor that has no use here."""
    for pattern, replacement in renames.items():
        published = re.sub(pattern, replacement, published, count=1)
    return published


def renamed(state: Mapping[str, Tensor], renames: Mapping[str, str]) -> dict[str, Tensor]:
    return {key: own.float() for name, own in state.items() if (key := rename_key(name, renames))}
