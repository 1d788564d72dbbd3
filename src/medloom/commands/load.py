"""`medloom.load`"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from medloom.commands.open_model import OpenModel
from medloom.commands.prompted_masks import PromptedMasks
from medloom.commands.prompting import labeller_for, refuse_prompts
from medloom.core.errors import UserError
from medloom.data.cases import UNKNOWN, Case, Problem, Source
from medloom.data.images.reading import LoadedImage, checked_image, load_image
from medloom.data.labels import as_values
from medloom.data.layouts.channel_files import channel_files
from medloom.data.layouts.dicom import SeriesFinder, with_series
from medloom.data.reading import LoadedCase, assemble, load_case, picture_as_volume
from medloom.data.survey import stop_at_errors
from medloom.io.files import PathLike, UnusableFile, absolute
from medloom.io.nifti import from_image, to_image
from medloom.io.pictures import pixels_of
from medloom.io.volume import Array
from medloom.tasks.prompts import parse_prompts

IN_MEMORY = Path("the image")


class Model(nn.Module):
    """A trained network. Called on prepared (B, C, H, W) or (B, C, X, Y, Z) tensors, it gives the
    logits, an image-text model's embeddings, or an encoder's features, in 3D a map for each level.
    SAT also takes (B, N, D) prompts, which `embed` makes of a `text` and a `modality`.

    `predict` and `embed` also do the preparation. A volume is a path or a nibabel image, or a list
    of either with one for each channel. A 2D image is a path, a Pillow image or an array, (H, W) or
    (H, W, C); a list of those gives a result for each.
    """

    def __init__(self, opened: OpenModel) -> None:
        super().__init__()
        self._opened = opened
        is_encoder = opened.info.task == "encoder"
        self.network = opened.network.get_submodule("encoder") if is_encoder else opened.network
        self.labels: dict[int, str] = dict(opened.info.labels)

    def forward(self, volumes: Tensor, *more: Tensor) -> Any:
        return self.network(volumes, *more)

    def predict(
        self,
        image: Any,
        *,
        prompt: str | Sequence[str] | None = None,
        multi_label: bool = False,
        modality: str | None = None,
    ) -> Any:
        """Each class's probability by name, or a label map on the scan's own grid.

        That of a volume is a nibabel image, and that of a 2D image an (H, W) array.

        An image-text model takes `prompt` and `multi_label`, as `medloom.predict` does. SAT
        takes `prompt`, and numbers the masks 1, 2, ... in that order.
        """
        model, prompts = self._opened, parse_prompts(prompt)
        model.refuse_encoder()
        refuse_prompts(model, prompts, multi_label)
        if model.info.flat and isinstance(image, list | tuple):
            return [self.predict(own) for own in image]
        if model.info.task == "masks":
            case, loaded = self._volume(image, modality)
            if model.info.reads_terms:
                masks = PromptedMasks(model, prompts)
                label_map = as_values(masks.classes(case, loaded, masks.asked(case)), masks.labels)
            else:
                label_map = as_values(model.classes(case, loaded), model.info.labels)
            stored = loaded.as_stored(label_map)
            return stored[..., 0].T if model.info.flat else to_image(stored, loaded.scans[0].header)
        labeller = labeller_for(model, prompts, multi_label)
        features = self.embed(image, modality=modality)
        rows = [
            dict(
                zip(labeller.classes.names, labeller.probabilities([own])[0].tolist(), strict=True)
            )
            for own in np.atleast_2d(features)
        ]
        return rows if features.ndim == 2 else rows[0]

    def embed(
        self,
        image: Any = None,
        *,
        text: str | Sequence[str] | None = None,
        modality: str | None = None,
    ) -> Array:
        """The vector of an image or of a `text`, (D,); for a list of 2D images or texts, (N, D)."""
        model = self._opened
        if (image is None) == (text is None):
            raise UserError("give either an image or a text to embed.")
        if isinstance(text, str):
            return model.text_features([text], modality)[0]
        if text is not None:
            return model.text_features([*text], modality)
        if not model.info.has_backbone:
            return model.features([model.prepared_volume(*self._volume(image, modality)).voxels])[0]
        of_paths = isinstance(image, np.ndarray) and image.dtype.kind == "U"
        several = of_paths or isinstance(image, list | tuple | Iterator)
        image = list(image) if several else image
        problems: list[Problem] = []
        if several and not image:
            raise UserError("the list holds no image.")
        inputs = (
            model.prepared_image(*_image(own), problems) for own in (image if several else [image])
        )
        features = np.array(model.features(inputs))
        stop_at_errors(problems, "")
        return features if several else features[0]

    def _volume(self, image: Any, modality: str | None) -> tuple[Case, LoadedCase]:
        model = self._opened
        if model.info.flat:
            picture, path = _image(image)
            case = Case(Source(Path()), (path,), model.info.modalities[0], "", "")
            return case, picture_as_volume(case, picture)
        channels = list(image) if isinstance(image, list | tuple) else [image]
        if len(channels) not in (1, model.info.channels):
            raise UserError(
                "a list holds the channels of one scan, "
                f"and the model takes {model.info.channels}. Call predict once for each scan."
            )
        if all(hasattr(channel, "affine") for channel in channels):
            names = tuple(IN_MEMORY for _ in channels)
            case = self._expected(
                Case(Source(Path()), names, (UNKNOWN,) * len(names), "", ""), modality
            )
            in_one = model.info.channels if len(channels) == 1 else 1
            loaded = assemble(case, [from_image(channel, names[0], in_one) for channel in channels])
        else:
            case = self._expected(_case_of(channels, model.info.channels), modality)
            loaded = load_case(case)
        stop_at_errors(loaded.warnings, "")
        return case, loaded

    def _expected(self, case: Case, modality: str | None) -> Case:
        turned = replace(case, orientation=self._opened.info.orientation)
        return self._opened.expecting(turned, modality)


def _image(image: Any) -> tuple[LoadedImage, Path]:
    from PIL.Image import Image

    if isinstance(image, str | os.PathLike):
        return load_image(absolute(image)), absolute(image)
    pixels = pixels_of(image) if isinstance(image, Image) else np.asarray(image)
    is_image = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4))
    if not (is_image and pixels.size and pixels.dtype.kind in "uif"):
        raise UserError(
            "a 2D image is a path, a Pillow image, or numbers of shape (H, W) or (H, W, 3); "
            f"this is a {type(image).__name__} of shape {pixels.shape}."
        )
    return checked_image(np.atleast_3d(pixels)[..., :3], IN_MEMORY), IN_MEMORY


def _case_of(paths: Sequence[Any], channels: int) -> Case:
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise UserError(
            "predict needs a path or a nibabel image: an array has no spacing or orientation."
        )
    files = tuple(map(absolute, paths))
    if len(files) == 1:
        files = tuple(channel_files(files[0], channels))
    case = Case(Source(files[0].parent), files, (UNKNOWN,) * len(files), "", "")
    case = with_series(case, [SeriesFinder().at(own, as_volume=True) for own in files])
    if case.dimensions == 2:
        raise UnusableFile(files[0], "is a 2D image, and the model takes volumes. Give a volume.")
    return case


def load(model: PathLike, *, device: str = "auto", precision: str = "auto") -> Model:
    """A model folder, a run folder or `timm:NAME`, as a module in eval mode."""
    return Model(OpenModel(model, device, precision)).eval()
