"""`medloom import`"""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from medloom.core.console import note
from medloom.core.errors import UserError, listing
from medloom.core.settings import check, merge, unflatten
from medloom.data.preprocessing.registry import preprocessor_of
from medloom.io.drafts import NewFiles
from medloom.io.files import PathLike, absolute
from medloom.io.model_folder import ModelFolder
from medloom.io.torch_files import refuse_nan
from medloom.methods import registry
from medloom.networks.encoders.families import encoder_of
from medloom.networks.weights import misfits
from medloom.training.documents import model_card


def import_checkpoint(
    kind: str,
    files: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    set: Mapping[str, Any] | None = None,
) -> Path:
    """Convert a published checkpoint into the model folder `out`, and return that folder.

    For `ace-lora`, `files` also holds the base model: an open_clip folder, or its name on the Hub.
    For `sat` it holds the network's file and its text encoder's, and may hold a list of terms.
    `set` corrects what the file does not record, as in `{"images.size": 256}`.
    """
    read = registry.importer(kind)
    folder = absolute(out)
    # These are not made absolute, since one may be a name on the Hugging Face Hub.
    sources = [*map(str, [files] if isinstance(files, str | os.PathLike) else files)]
    if not sources:
        raise UserError("there is nothing to import. Name the checkpoint.")
    new = NewFiles(folder)
    info, tensors, tokenizer = read(sources)
    method = registry.method(str(info.method))
    settings = check(method.config.kept_with_model, merge(info.settings, unflatten(set or {})))
    info = info.model_copy(update={"settings": settings.tree()})
    with torch.device("meta"):
        network = method.training.network_for(info)
    expected = network.state_dict()

    if mismatches := misfits(expected, tensors):
        fraction = 1 - len(mismatches) / len(expected.keys() | tensors.keys())
        raise UserError(
            f"{' with '.join(sources)} is not a whole {kind} checkpoint: {fraction:.1%} of the "
            "tensors match\n"
            f"{listing(mismatches)}\nGive a file as the published code saved it."
        )
    weights = {
        key: tensors[key].reshape(like.shape).to(like.dtype, copy=True)
        for key, like in expected.items()
    }
    refuse_nan(Path(sources[0]), weights)
    with new.drafting() as draft:
        ModelFolder(draft, info).write(weights, model_card(info), tokenizer)
    assumed = "The file records no preprocessing; this is assumed"
    origin = "The preprocessing is" if tokenizer else assumed
    note(
        f"Imported {len(weights)} tensors of {encoder_of(info, network)}. {origin} "
        f"(--set changes it):\n  {json.dumps(preprocessor_of(info).parameters)}"
    )
    return folder
