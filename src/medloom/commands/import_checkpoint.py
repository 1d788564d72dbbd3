"""`medloom import`"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from medloom.commands.configuration import as_sources
from medloom.core.console import note
from medloom.core.errors import UserError, listing
from medloom.core.settings import check, merge, unflatten
from medloom.io.files import PathLike, UnusableFile, absolute, is_occupied, shown
from medloom.io.model_folder import ModelFolder
from medloom.methods import registry
from medloom.report.model_card import model_card


def import_checkpoint(
    kind: str,
    files: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    set: Mapping[str, Any] | None = None,
) -> Path:
    """Convert a published checkpoint into the model folder `out`, and return that folder.

    `set` corrects what the file does not record, as in `{"images.size": 256}`.
    """
    read = registry.checkpoint_reader(kind)
    folder, paths = absolute(out), [Path(path) for path in as_sources(files)]
    if len(paths) != 1:
        raise UserError(f"import {kind} takes one file, not {len(paths)}.")
    if is_occupied(folder):
        raise UnusableFile(folder, "exists already. Choose a new or empty folder for --out.")
    info, given = read(paths[0])
    settings = check(
        registry.config_class(info.method).kept_with_model,
        merge(info.settings, unflatten(set or {})),
    )
    info = info.model_copy(update={"settings": settings.tree()})
    training = registry.training_class(info.method)
    with torch.device("meta"):
        wanted = training.network_for(info).state_dict()

    faults = [f"{key} is missing" for key in wanted if key not in given]
    faults += [f"{key} is not expected" for key in given if key not in wanted]
    # A kernel of 1 is a matrix here, so axes of length 1 do not count.
    faults += [
        f"{key} is {list(given[key].shape)}, not {list(weight.shape)}"
        for key, weight in wanted.items()
        if key in given and given[key].squeeze().shape != weight.squeeze().shape
    ]
    if faults:
        share = 1 - len(faults) / len(wanted.keys() | given.keys())
        raise UserError(
            f"{shown(paths[0])} is not a whole {kind} checkpoint: {share:.1%} of the tensors "
            "match\n"
            f"{listing(faults)}\nGive a file as the published code saved it."
        )
    weights = {
        key: given[key].reshape(like.shape).to(like.dtype, copy=True)
        for key, like in wanted.items()
    }
    ModelFolder(folder, info).write(weights, model_card(info, training.paper))
    prepared = json.dumps(info.settings.get("images") or info.settings["preparation"]["modalities"])
    network = f" of {info.settings['backbone']['name']}" if info.dimensions == 2 else ""
    note(
        f"Imported {len(weights)} tensors{network}. The file does not record the preparation, so "
        f"this is assumed, which --set changes:\n  {prepared}"
    )
    return folder
