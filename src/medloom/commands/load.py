"""`medloom.load`"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn

from medloom.core.errors import UserError
from medloom.data.cache import entry_path
from medloom.inference.model import Ensemble, LoadedModel
from medloom.inference.predictor import Embedder
from medloom.io.files import PathLike, absolute, make_folder
from medloom.io.model_folder import TOKENIZER, ModelFolder, digest_of_weights, is_name
from medloom.io.volume import Array
from medloom.methods.base import load_network
from medloom.methods.loading import load_model, prediction_task
from medloom.networks.weights import misfits
from medloom.tasks.base import Options
from medloom.tasks.prompts import parse_prompts


class Model(nn.Module):
    """A trained network, which takes preprocessed (B, C, H, W) or (B, C, X, Y, Z) tensors.

    It returns logits, values, an image-text model's embeddings, or an encoder's features (in 3D, a
    map per level). SAT also takes (B, N, D) prompts, which `embed` computes from a `text` and a
    `modality`.

    `predict` and `embed` also do the preprocessing, and always run in eval mode. A volume is a
    path, a nibabel or SimpleITK image, or an (X, Y, Z) array with its `affine`; a list holds one
    for each channel. A 2D image is a path, a Pillow or SimpleITK image, or an (H, W) or (H, W, C)
    array; a list of those gives a result for each.
    """

    def __init__(self, model: LoadedModel, source: PathLike) -> None:
        super().__init__()
        self._model, self.network = model, model.module
        self._source = source if is_name(source) else absolute(source)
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
        """Returns each class's probability by name, a value, or a label map on the scan's grid.

        A SimpleITK image or an array gets a label map of the same type. Otherwise, the label map
        is a nibabel image for a volume, and an (H, W) array for a 2D image.

        An image-text model takes `prompt` and `multi_label`, as `medloom.predict` does. SAT
        takes `prompt`, and numbers the masks 1, 2, ... in that order.
        """
        options = Options(parse_prompts(prompt), multi_label, tta, modality=modality)
        task_class = prediction_task(self._model, options)
        with self._in_eval_mode():
            task = task_class.for_prediction(Ensemble([self._model]), options)
            return task.in_memory(task.to_python, image, affine)

    def embed(
        self,
        image: Any = None,
        *,
        text: str | Sequence[str] | None = None,
        modality: str | None = None,
        affine: ArrayLike | None = None,
    ) -> Array:
        """Embeds an image or a `text` as (D,), or a list of 2D images or texts as (N, D)."""
        if (image is None) == (text is None):
            raise UserError("give either an image or a text to embed.")
        with self._in_eval_mode():
            if isinstance(text, str):
                return self._model.embed_texts([text], modality)[0]
            if text is not None:
                return self._model.embed_texts([*text], modality)
            embedder = Embedder(self._model, modality)
            return np.array(embedder.in_memory(lambda _, __, embedding: embedding, image, affine))

    def _stored_as(self) -> PathLike:
        """Returns the model's path or name. If its weights have changed, a copy is cached first."""
        folder = self._model.folder
        assert folder is not None
        stored = replace(self._model, network=load_network(folder)).weights_to_save()
        weights = {
            key: weight.to(stored.get(key, weight).dtype)
            for key, weight in self._model.weights_to_save().items()
        }
        if (digest := digest_of_weights(weights)) == digest_of_weights(stored):
            return self._source
        if not folder.path.is_dir() or misfits(folder.weights(), weights):
            raise UserError(
                f"the weights of {self._model} were changed in memory, and cannot be saved in its "
                "format. Use the model's own predict and embed, or load it again."
            )
        make_folder(path := entry_path("models", digest + folder.file_digest()))
        tokenizer = folder.tokenizer() if (folder.path / TOKENIZER).is_file() else None
        ModelFolder(path, folder.info).write(
            weights, "Weights that were changed in memory.\n", tokenizer
        )
        return path

    @contextmanager
    def _in_eval_mode(self) -> Iterator[None]:
        """Restores each module's mode afterwards, since frozen ones may differ from the rest."""
        modes = {module: module.training for module in self._model.network.modules()}
        self._model.network.eval()
        try:
            yield
        finally:
            for module, training in modes.items():
                module.training = training


def load(model: PathLike, *, device: str = "auto", precision: str = "auto") -> Model:
    """Load a model or run folder, `hf:OWNER/NAME` or `timm:NAME` as a module in eval mode.

    The other functions take the result in place of a model folder, with the weights that it has
    at that time. They use their own `device` and `precision`.
    """
    return Model(load_model(model, device, precision), model).eval()
