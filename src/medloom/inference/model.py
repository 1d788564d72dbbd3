"""A loaded model (a network with its settings and preprocessor), and an ensemble of them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from medloom.core.console import note
from medloom.core.errors import UserError
from medloom.data.cases import Case
from medloom.data.checks import CheckedCase
from medloom.data.preprocessing.registry import preprocessor_of
from medloom.data.text import Tokenizer
from medloom.engine.hardware import Hardware
from medloom.io.files import pretty_path
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.io.volume import Array
from medloom.networks.encoders.families import encoder_of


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

    def encode(self, batch: Tensor) -> Tensor:
        """Returns the (B, D) embeddings of a preprocessed batch."""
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


Member = TypeVar("Member", bound=LoadedModel, covariant=True)


class Ensemble(Generic[Member]):
    """The models whose predictions are averaged. Most often there is only one."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.members = members
        self._held_out_by: dict[object, Sequence[Member]] = {}

    @property
    def first(self) -> Member:
        """The first member, whose inputs and outputs are of the same kind as all the others'."""
        return self.members[0]

    @property
    def cross_validation_scans(self) -> set[str]:
        """The digests of all training scans, if every member is a cross-validation fold."""
        if not all(member.info.fold for member in self.members):
            return set()
        return {digest for member in self.members for digest in member.info.trained_on}

    @property
    def info(self) -> ModelInfo:
        """A scan counts as trained on if any member saw it or, among folds, if all of them did."""
        seen = [{*member.info.trained_on} for member in self.members]
        by_init = {digest for member in self.members for digest in member.info.init_trained_on}
        trained_on = set.intersection(*seen) if self.cross_validation_scans else set.union(*seen)
        return self.first.info.model_copy(
            update={"trained_on": (*trained_on,), "init_trained_on": (*by_init,)}
        )

    def hold_out(self, cases: Sequence[CheckedCase]) -> None:
        """From now on, each of these cases goes only to the folds that were not trained on it."""
        if len(self.members) == 1 or not self.cross_validation_scans:
            return
        seen = {member: {*member.info.trained_on} for member in self.members}
        for checked in cases:
            unseen_by = [member for member in seen if checked.stats.digest not in seen[member]]
            if 0 < len(unseen_by) < len(seen):
                self._held_out_by[checked.case.scan_key] = unseen_by
        if self._held_out_by:
            note("Each case is scored by the fold that held it out, and the scores are pooled.")

    def members_for(self, case: Case) -> Sequence[Member]:
        return self._held_out_by.get(case.scan_key, self.members)
