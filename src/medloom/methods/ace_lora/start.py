"""Starting from a base, or from a model that already has an adapter."""

import math

from timm.layers import resample_abs_pos_embed

from medloom.core.errors import UserError, listing
from medloom.core.settings import Tree
from medloom.io.files import UnusableFile, pretty_path
from medloom.io.model_folder import ModelFolder
from medloom.methods.ace_lora.network import AceLora
from medloom.methods.initial_weights import misfits
from medloom.methods.pretrained import Base

POSITIONS = "encoder.pos_embed"
_STATISTICS = ("image_projection.mean", "image_projection.std")


def network_settings(init: ModelFolder) -> Tree:
    """The towers are `init`'s, and so is each part of an adapter that it has."""
    given = init.info.settings
    if init.info.method != "ace_lora":
        raise UnusableFile(
            init.path,
            "has no text tower. Give --init a model of ace-lora or of `medloom import open-clip`.",
        )
    keys = ["backbone", "text_encoder", "projection"]
    keys += [part for part in ("lora", "hypergraph") if given[part]["towers"] != "none"]
    no_base = {} if isinstance(init, Base) else {"base": None}
    return {key: given[key] for key in keys} | {"images": {"channels": 3}} | no_base


def default_settings(init: ModelFolder) -> Tree:
    given = init.info.settings
    if not isinstance(init, Base):
        return {key: given[key] for key in ("text", "published_faults")}
    return {
        "images": {key: given["images"][key] for key in ("size", "mean", "std")},
        "text": {"length": given["text"]["length"]},
    }


def load_base(network: AceLora, base: ModelFolder) -> str:
    """Every frozen weight must come from `base`. Says how much trains."""
    state, given = network.state_dict(), base.weights()
    if POSITIONS in given and (count := given[POSITIONS].shape[1] - 1) == math.isqrt(count) ** 2:
        grid = list(network.encoder.patch_embed.grid_size)
        given[POSITIONS] = resample_abs_pos_embed(given[POSITIONS], grid, antialias=False)
    trained = {key: own for key, own in network.named_parameters() if own.requires_grad}
    new = {*trained, *_STATISTICS} - {*given, "scale"}
    if faults := misfits({key: own for key, own in state.items() if key not in new}, given):
        raise UserError(
            f"the weights of {pretty_path(base.path)} do not fit its own config\n{listing(faults)}\n"
            "Copy the model again, or give another."
        )
    network.load_state_dict(state | given)
    count, total = (sum(own.numel() for own in part.values()) for part in (trained, state))
    loaded = sum(own.numel() for own in given.values())
    return f"Loaded {100 * loaded // total}% of all weights from {pretty_path(base.path)}; {count:,} train."
