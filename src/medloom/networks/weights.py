"""Loading another model's weights into a network, and renaming the tensors of a checkpoint."""

import re
from collections.abc import Callable, Container, Mapping
from pathlib import Path

from torch import Tensor, nn

from medloom.core.errors import UserError, counted, listing
from medloom.io.files import UnusableFile, pretty_path

Renames = Mapping[str, str | Callable[[re.Match[str]], str]]
"""Regular expressions and their replacements, applied in order. An empty name drops a tensor."""

UNWRAP = {r"^(module\.|_orig_mod\.)+": ""}
"""Removes the prefixes that DistributedDataParallel and `torch.compile` add."""
_INPUT_LAYERS = (nn.Conv2d, nn.Conv3d, nn.Linear)


def misfits(expected: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> list[str]:
    """Describes each tensor that is missing from `weights`, unexpected, or of the wrong shape."""
    problems = [f"{key} is missing" for key in expected if key not in weights]
    problems += [f"{key} is not expected" for key in weights if key not in expected]
    # Pointwise convolutions are stored as matrices here, so axes of length 1 are ignored.
    return problems + [
        f"{key} is {list(weights[key].shape)}, not {list(weight.shape)}"
        for key, weight in expected.items()
        if key in weights and weights[key].squeeze().shape != weight.squeeze().shape
    ]


def load_initial_weights(network: nn.Module, weights: dict[str, Tensor], path: Path) -> str:
    """Loads the matching weights, which must include the whole encoder, and returns a summary."""
    state, weights, adapted = network.state_dict(), dict(weights), ""
    layers = network.get_submodule("encoder").named_modules(prefix="encoder")
    first = next(f"{name}.weight" for name, layer in layers if isinstance(layer, _INPUT_LAYERS))
    channels = state[first].shape[1]
    if first in weights and (before := weights[first].shape[1]) != channels:
        # A scan with the same values in every channel gives the response it gave before.
        averaged = weights[first].sum(1, keepdim=True) / channels
        weights[first] = averaged.repeat_interleave(channels, dim=1)
        adapted = f" The first layer was adapted from {counted(before, 'channel')} to {channels}."
    matching = {
        key: weights[key]
        for key in state
        if key in weights and weights[key].shape == state[key].shape
    }
    encoder = {key for key in (*state, *weights) if key.startswith("encoder.")}
    if unmatched := sorted(encoder - set(matching)):
        raise UnusableFile(
            path,
            f"does not fit this network: {1 - len(unmatched) / len(encoder):.0%} of the encoder's "
            f"tensors match, and {unmatched[0]} does not. Give another model to --init.",
        )
    new = sorted({key.partition(".")[0] for key in state.keys() - matching.keys()})
    fresh = f" New: {', '.join(new)}." if new else ""
    loaded = _load(network, matching)
    return f"Loaded 100% of the encoder, {loaded}, from {pretty_path(path)}.{fresh}{adapted}"


def load_pretrained(
    network: nn.Module, weights: dict[str, Tensor], keys: Container[str], path: Path, hint: str
) -> str:
    """Loads `weights`, which must hold exactly the network's `keys`, and returns a summary."""
    expected = {key: weight for key, weight in network.state_dict().items() if key in keys}
    if problems := misfits(expected, weights):
        raise UserError(
            f"the weights of {pretty_path(path)} do not fit this network\n"
            f"{listing(problems)}\n{hint}"
        )
    count = sum(weight.numel() for weight in network.parameters() if weight.requires_grad)
    return f"Loaded {_load(network, weights)} from {pretty_path(path)}; {count:,} parameters train."


def _load(network: nn.Module, weights: dict[str, Tensor]) -> str:
    state = network.state_dict()
    network.load_state_dict(state | weights)
    loaded, total = (sum(map(Tensor.numel, part.values())) for part in (weights, state))
    return f"{100 * loaded // total}% of all weights"


def rename_key(key: str, renames: Renames) -> str:
    for pattern, replacement in renames.items():
        key = re.sub(pattern, replacement, key, count=1)
    return key


def renamed(state: Mapping[str, Tensor], renames: Renames) -> dict[str, Tensor]:
    return {new: state[old].float() for old in state if (new := rename_key(old, renames))}
