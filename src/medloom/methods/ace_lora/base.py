"""Starting from the pretrained model that `base` names, or from one that has an adapter."""

import math

from timm.layers import resample_abs_pos_embed

from medloom.core.errors import UserError, listing
from medloom.core.settings import Tree
from medloom.io.files import absolute, pretty_path
from medloom.io.hub import DownloadFailed
from medloom.io.model_folder import OPEN_CLIP_CONFIG, ModelFolder
from medloom.methods.ace_lora.network import AceLora
from medloom.methods.ace_lora.paired_base import paired_base
from medloom.methods.ace_lora.published_open_clip import open_clip_base
from medloom.methods.ace_lora.settings import AceConfig
from medloom.networks.pretrained import Base
from medloom.networks.weights import misfits


def open_base(config: AceConfig) -> ModelFolder:
    try:
        return _open(config)
    except DownloadFailed as error:
        flag = "base=FOLDER" if isinstance(config.base, str) else "base.image=FOLDER, or base.text"
        raise UserError(f"{error} That is --set {flag}.") from None


def _open(config: AceConfig) -> ModelFolder:
    if config.base is None:
        raise UserError("there is no model to adapt. Name one with --set base=NAME, or --init.")
    if not isinstance(config.base, str):
        return paired_base(config.base)
    folder = absolute(config.base)
    if (folder / "config.json").is_file() and not (folder / OPEN_CLIP_CONFIG).is_file():
        raise UserError(
            f"{config.base} has no {OPEN_CLIP_CONFIG}. Give a medloom model to --init, "
            "and one of transformers to ace-lora-small, as base.image or base.text."
        )
    return open_clip_base([config.base])


POSITIONS = "encoder.pos_embed"
_STATISTICS = ("image_projection.mean", "image_projection.std")


def network_settings(init: ModelFolder) -> Tree:
    """The towers are `init`'s, and so is each part of an adapter that it has."""
    given = init.info.settings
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
