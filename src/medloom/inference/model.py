"""A loaded model (a network with its settings and preprocessor), and an ensemble of them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import compress
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from medloom.core.errors import UserError
from medloom.data.cases import Case
from medloom.data.preprocessing.registry import preprocessor_of
from medloom.data.text import Tokenizer
from medloom.engine.hardware import Hardware
from medloom.io.files import pretty_path
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.io.volume import Array
from medloom.networks.encoders.families import encoder_of
from medloom.networks.heads import Classifier
from medloom.networks.pyramid import PyramidSegmenter


@dataclass(eq=False)
class LoadedModel:
    """A model folder on a device, or the network of a run during validation.

    A task whose network takes more than images has a subclass.
    """

    info: ModelInfo
    settings: Any
    """The method's settings, as stored in the model folder."""
    network: nn.Module
    tokenizer_json: str | None = None
    """It is set during training. Otherwise the tokenizer is read from `folder` on demand."""
    folder: ModelFolder | None = None
    hardware: Hardware | None = None
    """It is None during training, where the trainer sets the precision."""

    def __post_init__(self) -> None:
        self.preprocessor = preprocessor_of(self.info)
        self.encoder = encoder_of(self.info, self.network)

    def __str__(self) -> str:
        return pretty_path(self.folder.path) if self.folder else "the model"

    @property
    def module(self) -> nn.Module:
        """The module that `medloom.load` calls and `export` writes."""
        return self.network

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.preprocessor.input_shape

    def example_inputs(self, batch: int) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each input of `module`."""
        return {"images": (batch, self.preprocessor.channels, *self.input_shape)}

    @property
    def weight(self) -> Tensor:
        """A parameter of the network, whose device and dtype the inputs must have."""
        return next(self.network.parameters())

    def read_tokenizer(self, length: int, pad_id: int) -> Tokenizer:
        description = self.folder.tokenizer() if self.folder else self.tokenizer_json
        assert description
        return Tokenizer(description, length, pad_id)

    def autocast(self) -> AbstractContextManager[object]:
        return self.hardware.autocast() if self.hardware else nullcontext()

    def digest(self) -> str:
        """Returns a digest of everything that affects its results, except for the device."""
        assert self.folder and self.hardware
        return f"{self.folder.file_digest()} {self.hardware.precision}"

    def weights_to_save(self) -> dict[str, Tensor]:
        """Returns the network's weights on the CPU, as a model folder stores them."""
        return {key: weight.cpu() for key, weight in self.network.state_dict().items()}

    def encode(self, batch: Tensor) -> Tensor:
        """Returns the (B, D) embeddings of a preprocessed batch."""
        if isinstance(self.network, PyramidSegmenter):
            batch = self.network.encoder_input(batch)
        return self.encoder.pooled(batch)

    @torch.no_grad()
    def embed(self, arrays: Sequence[Array]) -> list[Array]:
        """Returns the embedding of each preprocessed image or volume."""
        with self.autocast():
            vectors = self.preprocessor.pool(self.encode, arrays, self.weight)
            return [vector.numpy() for vector in vectors]

    def embed_texts(self, texts: Sequence[str], modality: str | None = None) -> Array:
        """Returns the (texts, D) embeddings of texts that a user typed."""
        if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
            raise UserError("a text to embed is empty. Give each one some words.")
        return self._embed_texts(texts, modality)

    def _embed_texts(self, texts: Sequence[str], modality: str | None) -> Array:
        raise UserError(f"{self} has no text encoder. Give a model of ace-lora or SAT.")


class HeadedModel(LoadedModel):
    """A classifier or a regressor, whose embeddings are the features that its head reads."""

    network: Classifier

    def encode(self, batch: Tensor) -> Tensor:
        return self.network.features(batch)


Member = TypeVar("Member", bound=LoadedModel, covariant=True)


class Ensemble(Generic[Member]):
    """The models whose predictions are averaged. Most often there is only one."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.members = members
        self.fitted_on: set[object] = set()
        """The `scan_key` of each scored case on which the postprocessing was fitted."""
        self._held_out_by: dict[object, Sequence[Member]] = {}

    @property
    def first(self) -> Member:
        """The first member, whose inputs and outputs are of the same kind as all the others'."""
        return self.members[0]

    @property
    def info(self) -> ModelInfo:
        return self.first.info

    @property
    def folders(self) -> list[ModelFolder]:
        return [member.folder for member in self.members if member.folder]

    @property
    def is_cross_validation(self) -> bool:
        return all(member.info.fold for member in self.members)

    def hold_out(self, case: Case, members: Sequence[bool]) -> None:
        """From now on, the case goes only to these members."""
        self._held_out_by[case.scan_key] = [*compress(self.members, members)]

    def members_for(self, case: Case) -> Sequence[Member]:
        return self._held_out_by.get(case.scan_key, self.members)
