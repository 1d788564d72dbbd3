"""`medloom.load`"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn

from medloom.core.errors import UserError
from medloom.inference.model import Ensemble, LoadedModel
from medloom.inference.predictor import Embedder
from medloom.io.files import PathLike
from medloom.io.volume import Array
from medloom.methods.loading import load_model, prediction_task
from medloom.tasks.base import Options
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

    def __init__(self, model: LoadedModel) -> None:
        super().__init__()
        self._model, self.network = model, model.module
        self.labels: dict[int, str] = dict(model.info.labels)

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
        options = Options(parse_prompts(prompt), multi_label, tta, modality=modality)
        task = prediction_task(self._model, options).for_prediction(
            Ensemble([self._model]), options
        )
        return task.in_memory(task.to_python, image, affine)

    def embed(
        self,
        image: Any = None,
        *,
        text: str | Sequence[str] | None = None,
        modality: str | None = None,
        affine: ArrayLike | None = None,
    ) -> Array:
        """The vector of an image or of a `text`, (D,); for a list of 2D images or texts, (N, D)."""
        if (image is None) == (text is None):
            raise UserError("give either an image or a text to embed.")
        if isinstance(text, str):
            return self._model.embed_texts([text], modality)[0]
        if text is not None:
            return self._model.embed_texts([*text], modality)
        embedder = Embedder(self._model, modality)
        return np.array(embedder.in_memory(lambda _, __, embedding: embedding, image, affine))


def load(model: PathLike, *, device: str = "auto", precision: str = "auto") -> Model:
    """A model folder, a run folder, `hf:OWNER/NAME` or `timm:NAME`, as a module in eval mode."""
    return Model(load_model(model, device, precision)).eval()
