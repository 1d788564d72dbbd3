"""`medloom.load`"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from medloom.commands.open_model import OpenModel
from medloom.core.errors import UserError
from medloom.data.cases import UNKNOWN, Case, Source
from medloom.data.discover import channel_files
from medloom.data.reading import assemble, load_case
from medloom.data.survey import stop_at_errors
from medloom.io.files import PathLike, absolute
from medloom.io.nifti import from_image, to_image


class Model(nn.Module):
    """A trained network. Called on prepared (B, C, X, Y, Z) tensors, it gives the logits or, for
    an encoder, each level's features; `predict` also does the preparation."""

    def __init__(self, opened: OpenModel) -> None:
        super().__init__()
        self._opened = opened
        masks = opened.info.task == "masks"
        self.network = opened.network if masks else opened.network.get_submodule("encoder")
        self.labels: dict[int, str] = dict(opened.info.labels)

    def forward(self, volumes: Tensor) -> Any:
        return self.network(volumes)

    def predict(self, image: Any, *, modality: str | None = None) -> Any:
        """The label map of a scan, as a nibabel image on the scan's own grid.

        `image` is a path or a nibabel image, or a list of either with one for each channel.
        """
        model = self._opened
        model.require_masks()
        channels = list(image) if isinstance(image, list | tuple) else [image]
        if len(channels) not in (1, model.info.channels):
            raise UserError(
                "a list holds the channels of one scan, "
                f"and the model takes {model.info.channels}. Call predict once for each scan."
            )
        if all(hasattr(channel, "affine") for channel in channels):
            names = tuple(Path("the image") for _ in channels)
            case = model.expecting(
                Case(Source(Path()), names, (UNKNOWN,) * len(names), "", ""), modality
            )
            in_one = model.info.channels if len(channels) == 1 else 1
            loaded = assemble(case, [from_image(channel, names[0], in_one) for channel in channels])
        else:
            case = model.expecting(_case_of(channels, model.info.channels), modality)
            loaded = load_case(case)
        stop_at_errors(loaded.warnings, "")
        label_map = model.label_map(model.classes(case, loaded))
        return to_image(loaded.as_stored(label_map), loaded.scans[0].header)


def _case_of(paths: Sequence[Any], channels: int) -> Case:
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise UserError(
            "predict needs a path or a nibabel image: an array has no spacing or orientation."
        )
    files = tuple(map(absolute, paths))
    if len(files) == 1:
        files = tuple(channel_files(files[0], channels))
    return Case(Source(files[0].parent), files, (UNKNOWN,) * len(files), "", "")


def load(model: PathLike, *, device: str = "auto", precision: str = "auto") -> Model:
    """A model folder or a run folder as a module in eval mode."""
    return Model(OpenModel(model, device, precision)).eval()
