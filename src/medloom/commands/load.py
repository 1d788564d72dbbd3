"""`medloom.load`"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn

from medloom.commands.ensemble import Ensemble
from medloom.commands.given_images import (
    IN_MEMORY,
    case_of,
    in_kind_of,
    is_path,
    picture_of,
    scan_of,
)
from medloom.commands.labelling import Labeller
from medloom.commands.open_model import OpenModel
from medloom.commands.prompted_masks import PromptedMasks
from medloom.commands.prompting import refuse_prompts
from medloom.core.errors import UserError
from medloom.data.cases import UNKNOWN, Case, Problem, Source
from medloom.data.checks import stop_at_errors
from medloom.data.labels import to_label_values
from medloom.data.reading import LoadedCase, assemble, image_as_volume, load_case
from medloom.io.files import PathLike
from medloom.io.formats import itk
from medloom.io.volume import Array
from medloom.tasks.prompts import parse_prompts


class Model(nn.Module):
    """A trained network. Called on prepared (B, C, H, W) or (B, C, X, Y, Z) tensors, it gives the
    logits, an image-text model's embeddings, or an encoder's features, in 3D a map for each level.
    SAT also takes (B, N, D) prompts, which `embed` makes of a `text` and a `modality`.

    `predict` and `embed` also do the preparation. A volume is a path, an image of nibabel or
    SimpleITK, or an (X, Y, Z) array with its `affine`; a list has one for each channel. A 2D image
    is a path, an image of Pillow or SimpleITK, or an array, (H, W) or (H, W, C); a list of those
    gives a result for each.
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
        affine: ArrayLike | None = None,
        tta: bool = False,
    ) -> Any:
        """Each class's probability by name, or a label map on the scan's own grid.

        A label map is a SimpleITK image or an array where the scan is one. Else that of a volume
        is a nibabel image, and that of a 2D image an (H, W) array.

        An image-text model takes `prompt` and `multi_label`, as `medloom.predict` does. SAT
        takes `prompt`, and numbers the masks 1, 2, ... in that order.
        """
        model, prompts = self._opened, parse_prompts(prompt)
        model.refuse_encoder()
        refuse_prompts(model, prompts, multi_label)
        models = Ensemble([model], tta)
        if model.info.task != "masks":
            labeller = Labeller.of(models, prompts, multi_label)
            rows = labeller([{model: own} for own in self._inputs(image, modality, affine)])
            named = [dict(zip(labeller.classes.names, own.tolist(), strict=True)) for own in rows]
            return named if self._is_several(image) else named[0]
        if model.info.flat and isinstance(image, list | tuple):
            return [self.predict(own, tta=tta) for own in image]
        case, loaded = self._volume(image, modality, affine)
        if model.info.reads_terms:
            masks = PromptedMasks(models, prompts)
            label_map = to_label_values(
                masks.classes(case, loaded, masks.asked(case)), masks.labels
            )
        else:
            label_map = to_label_values(models.classes(case, loaded), model.info.labels)
        stored, first = loaded.in_original_orientation(label_map), _channels(image)[0]
        if model.info.flat and not itk.is_image(first):
            return stored[..., 0].T
        return in_kind_of(first, stored, loaded.scans[0])

    def embed(
        self,
        image: Any = None,
        *,
        text: str | Sequence[str] | None = None,
        modality: str | None = None,
        affine: ArrayLike | None = None,
    ) -> Array:
        """The vector of an image or of a `text`, (D,); for a list of 2D images or texts, (N, D)."""
        model = self._opened
        if (image is None) == (text is None):
            raise UserError("give either an image or a text to embed.")
        if isinstance(text, str):
            return model.text_features([text], modality)[0]
        if text is not None:
            return model.text_features([*text], modality)
        features = np.array(model.features(self._inputs(image, modality, affine)))
        return features if self._is_several(image) else features[0]

    def _is_several(self, image: Any) -> bool:
        of_paths = isinstance(image, np.ndarray) and image.dtype.kind == "U"
        is_list = of_paths or isinstance(image, list | tuple | Iterator)
        return is_list and self._opened.info.has_backbone

    def _inputs(
        self, image: Any, modality: str | None, affine: ArrayLike | None
    ) -> Iterator[Array]:
        """As the network takes them."""
        model = self._opened
        if not model.info.has_backbone:
            yield model.prepared_volume(*self._volume(image, modality, affine)).voxels
            return
        if not (images := list(image) if self._is_several(image) else [image]):
            raise UserError("the list holds no image.")
        problems: list[Problem] = []
        yield from (model.prepared_image(*picture_of(own), problems) for own in images)
        stop_at_errors(problems, "")

    def _volume(
        self, image: Any, modality: str | None, affine: ArrayLike | None
    ) -> tuple[Case, LoadedCase]:
        info, channels = self._opened.info, _channels(image)
        if info.flat:
            picture, path = picture_of(image)
            case = Case(Source(Path()), (path,), info.modalities[0], "", "")
            return case, image_as_volume(case, picture)
        if len(channels) not in (1, info.channels):
            raise UserError(
                "a list holds the channels of one scan, "
                f"and the model takes {info.channels}. Call predict once for each scan."
            )
        if any(map(is_path, channels)):
            case = self._expected(case_of(channels, info.channels), modality)
            loaded = load_case(case)
        else:
            count = len(channels)
            case = Case(Source(Path()), (IN_MEMORY,) * count, (UNKNOWN,) * count, "", "")
            case, in_one = self._expected(case, modality), info.channels // count
            loaded = assemble(case, [scan_of(own, in_one, affine) for own in channels])
        stop_at_errors(loaded.warnings, "")
        return case, loaded

    def _expected(self, case: Case, modality: str | None) -> Case:
        turned = replace(case, orientation=self._opened.info.orientation)
        return self._opened.expecting(turned, modality)


def _channels(image: Any) -> list[Any]:
    return list(image) if isinstance(image, list | tuple) else [image]


def load(model: PathLike, *, device: str = "auto", precision: str = "auto") -> Model:
    """A model folder, a run folder, `hf:OWNER/NAME` or `timm:NAME`, as a module in eval mode."""
    return Model(OpenModel(model, device, precision)).eval()
